//! Saving and loading named tensors.

use std::fs;

use plugbay::{DType, checkpoint};

use super::*;

#[test]
fn tensors_go_from_any_device_and_layout_to_any_device() -> Result<()> {
    let (runtime, folder) = (with_queue(&[]).build()?, tempfile::tempdir()?);
    let ([cpu, first, second], path) = (devices(&runtime), folder.path().join("run/step.ckpt"));
    let matrix = first.tensor_of(&[2, 2], [1.0_f32, 2.0, 3.0, 4.0])?;
    let tensors = [
        ("a/b.weight", matrix.transpose(0, 1)?),
        ("flag", cpu.full(DType::BOOL, &[3], 1.0)?),
        ("half", matrix.cast(DType::BF16)?),
        ("step", cpu.tensor_of(&[], [7_i64])?),
        ("none", vector(&second, &[])),
    ];
    checkpoint::save(runtime.files(), &path, &tensors)?;
    let loaded = checkpoint::load(runtime.files(), &path, &second)?;
    assert_eq!((loaded.len(), floats(&loaded["a/b.weight"])), (5, vec![1.0, 3.0, 2.0, 4.0]));
    for (name, tensor) in &tensors {
        assert_eq!(
            (loaded[*name].to_array()?, loaded[*name].device().name()),
            (tensor.to_array()?, "queue:1")
        );
    }
    Ok(())
}

#[test]
fn a_failed_save_leaves_the_last_checkpoint() -> Result<()> {
    let (runtime, folder) = (with_queue(&[]).build()?, tempfile::tempdir()?);
    let ([cpu, queue, _], path) = (devices(&runtime), folder.path().join("last.safetensors"));
    let save = |tensors: &[(&str, Tensor)]| checkpoint::save(runtime.files(), &path, tensors);
    let good = vector(&cpu, &[1.0]);
    save(&[("w", good.clone())])?;
    let before = fs::read(&path)?;

    // The first tensor has been written by the time that the second turns out to be spoilt.
    let spoilt = vector(&queue, &[1.0]).gather(0, &queue.tensor_of(&[1], [5_i64])?)?;
    failure(
        save(&[("w", good.expand(&[1 << 22])?), ("bad", spoilt)]),
        &["tensor \"bad\"", "Gather", "out of range"],
    );
    let misnamed = path.with_extension("npz");
    failure(checkpoint::save(runtime.files(), misnamed, &[("w", good.clone())]), &[".safetensors"]);
    failure(save(&[("w", good.clone()), ("w", good.clone())]), &["two tensors are named \"w\""]);
    failure(
        save(&[("w", good.to(&Device::parallel(&[cpu, queue])?)?)]),
        &["tensor \"w\"", "`unpack`"],
    );
    assert_eq!((fs::read(&path)?, fs::read_dir(folder.path())?.count()), (before, 1));
    Ok(())
}

#[test]
fn loaded_tensors_outlive_a_save_over_their_file() -> Result<()> {
    let (runtime, folder) = (isolated().build()?, tempfile::tempdir()?);
    let (cpu, path) = (runtime.device("cpu")?, folder.path().join("w.safetensors"));
    checkpoint::save(runtime.files(), &path, &[("w", vector(&cpu, &[1.0; 4096]))])?;
    let old = checkpoint::load(runtime.files(), &path, &cpu)?.remove("w").unwrap();
    checkpoint::save(runtime.files(), &path, &[("w", (&old + 1.0)?)])?;
    assert_eq!(floats(&old), [1.0; 4096]);
    assert_eq!(floats(&checkpoint::load(runtime.files(), &path, &cpu)?["w"]), [2.0; 4096]);
    Ok(())
}

//! Checkpoints: named tensors in a safetensors file, to and from any scheme and device.
//!
//! ```
//! use plugbay::checkpoint;
//!
//! # let (runtime, folder) = (plugbay::Runtime::new()?, tempfile::tempdir()?);
//! # let (cpu, uri) = (runtime.device("cpu")?, folder.path().join("step-1.safetensors"));
//! let weights = [("w", cpu.tensor_of(&[2], [1.0_f32, 2.0])?)];
//! checkpoint::save(runtime.files(), &uri, &weights)?;
//! assert_eq!(checkpoint::load(runtime.files(), &uri, &cpu)?["w"].to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), plugbay::Error>(())
//! ```

use std::collections::BTreeMap;

use crate::fs::{Files, Uri};
use crate::{Device, Error, Result, Tensor, formats};

/// Saves tensors as one safetensors file, under any name but a `.npz`, `.npy` or `.pb`. The file is
/// replaced atomically, so a failure or a kill leaves the last checkpoint whole, and a scheme that
/// cannot do that is refused. Missing folders are made. The host holds one tensor at a time.
pub fn save<S: AsRef<str>>(
    files: &Files,
    uri: impl Into<Uri>,
    tensors: &[(S, Tensor)],
) -> Result<()> {
    let uri = uri.into();
    let placed: Vec<_> = tensors
        .iter()
        .map(|(name, tensor)| (name.as_ref(), tensor.dtype(), tensor.shape()))
        .collect();
    let blame = |index: usize, error: Error| {
        error.context(format_args!("{uri}: tensor {:?}", placed[index].0))
    };
    for (index, (_, tensor)) in tensors.iter().enumerate() {
        tensor.check_readable().map_err(|error| blame(index, error))?;
    }
    let fetch = |index: usize| tensors[index].1.to_array().map_err(|error| blame(index, error));
    formats::stream_safetensors(files, &uri, &placed, &fetch)
}

/// Puts every tensor of a checkpoint on a device. It also reads `.npz` files, and the shards that an
/// index such as `model.safetensors.index.json` lists. The tensors are copies, which nothing done to
/// the files afterwards can change.
pub fn load(
    files: &Files,
    uri: impl Into<Uri>,
    device: &Device,
) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    formats::read(files, &uri.into(), None, &mut |name, array| {
        let tensor = match files.wants_mapping() {
            true => device.upload(&array),
            // SAFETY: it was read into writable memory, and no two tensors of a file overlap.
            false => unsafe { device.upload_private(array) },
        };
        let tensor = tensor.map_err(|error| error.context(format_args!("tensor {name:?}")))?;
        tensors.insert(name, tensor);
        Ok(())
    })?;
    Ok(tensors)
}

//! What keeps a plugin alive, and how it and the process end.

use std::fs;
use std::io::Write;
use std::path::Path;

use plugbay::fs::WriteMode;
use plugbay::{Runtime, Tensor};
use plugbay_tests::{built, isolated};

use crate::rig::queue::Queue;
use crate::rig::*;

const LIBRARIES: [&str; 3] =
    ["libplugbay_plugin_cpu.so", "libplugbay_plugin_posix.so", "libplugbay_fixture_queue.so"];

fn ship_libraries(sandbox: &Path) {
    for name in LIBRARIES {
        fs::hard_link(built(name), sandbox.join(name)).unwrap();
    }
}

/// A runtime of shared libraries only, and tensors of which one is still being computed.
fn busy_runtime(sandbox: &Path) -> (Runtime, [Tensor; 2]) {
    let builder = isolated().linked_plugins(false).option("queue", "kernels", "Add");
    let builder = LIBRARIES.iter().fold(builder, |all, name| all.plugin(sandbox.join(name)));
    let runtime = builder.option("queue", "delay_us", "500").build().unwrap();
    let tensors = ["cpu:0", "queue:0"].map(|name| {
        let device = runtime.device(name).unwrap();
        // Long enough for the cpu to start the host's pool.
        let one = vector(&device, &vec![1.0; 1 << 18]);
        (0..3).fold(one.clone(), |sum, _| add(&device, &sum, &one))
    });
    (runtime, tensors)
}

#[test]
fn a_process_exits_cleanly_with_live_tensors_an_open_file_and_plugin_threads() {
    child::repeat(
        100,
        |sandbox, _| ship_libraries(sandbox),
        |sandbox| {
            let (runtime, _tensors) = busy_runtime(sandbox);
            let mut file = runtime.files().create("open", WriteMode::Append).unwrap();
            file.write_all(b"unfinished").unwrap();
            child::exit();
        },
    );
}

#[test]
fn tensors_and_files_outlive_their_runtime() {
    child::repeat(
        100,
        |sandbox, _| ship_libraries(sandbox),
        |sandbox| {
            let (runtime, tensors) = busy_runtime(sandbox);
            let mut file = runtime.files().create("late", WriteMode::Truncate).unwrap();
            drop(runtime);
            for tensor in tensors {
                // The queue has no Mul, so this falls back with no runtime left.
                let square = tensor.device().call("Mul", &[&tensor, &tensor], &[]).unwrap();
                assert!(floats(&square).iter().all(|&value| value == 16.0));
            }
            file.write_all(b"written").unwrap();
            file.commit().unwrap();
            assert_eq!(fs::read("late").unwrap(), b"written");
        },
    );
}

#[test]
fn a_plugin_is_destroyed_once_after_the_last_thing_that_it_made() {
    let folder = scratch();
    let path = folder.path().join("journal");
    let journal = || fs::read_to_string(&path).unwrap();
    let builder = isolated().plugin(c::minimal("kept", "").write(&folder, "library"));
    let runtime = builder.option("kept", "journal", path.to_str().unwrap()).build().unwrap();
    let device = runtime.device("kept").unwrap();
    let tensor = add(&device, &vector(&device, &[1.0]), &vector(&device, &[2.0]));
    content(&runtime, "kept").unwrap();

    drop((runtime.clone(), runtime, device));
    assert_eq!((floats(&tensor), journal()), (vec![3.0], "init\n".into()));
    drop(tensor);
    assert_eq!(journal(), "init\ndestroy\n");
}

#[test]
fn two_runtimes_share_no_plugins_or_options() {
    let folder = scratch();
    let library = c::minimal("store", "").write(&folder, "library");
    let [first, second, third] = [(); 3].map(|()| isolated().build().unwrap());
    first.load_plugin(&library, &[("content", "first")]).unwrap();
    second.load_plugin(&library, &[("content", "second")]).unwrap();
    assert_eq!(content(&first, "store").unwrap(), "first");
    drop(first);
    assert_eq!(content(&second, "store").unwrap(), "second");
    failure(content(&third, "store"), &["store"]);
}

#[test]
fn two_runtimes_share_no_device_but_can_exchange_tensors() {
    let queues = [(); 2].map(|()| Queue::new(&[("kernels", "Add"), ("delay_us", "2000")]));
    let [first, second] = queues.each_ref().map(|queue| queue.device("queue:0"));
    let tensor = vector(&first, &[1.0, 2.0]);
    assert!(first.memory().unwrap().in_use > 0);
    assert_eq!(second.memory().unwrap().in_use, 0);
    assert_eq!(floats(&add(&second, &tensor, &tensor)), [2.0, 4.0]);
    assert_eq!(queues.each_ref().map(|queue| queue.journal.count("launch Add")), [0, 1]);
}

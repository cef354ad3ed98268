//! The target for `.npy`, `.npz`, `.safetensors` and `.pb` files.

use plugbay::{DType, formats};

use crate::sandbox::{RUNTIME, accepted, serve};

pub fn check(input: &[u8]) -> bool {
    serve(input);
    let files = RUNTIME.files();
    let Some(tensors) = accepted(formats::read_tensors(files, "input")) else {
        accepted(formats::read_tensor(files, "input", "x"));
        return false;
    };
    for (_, array) in &tensors {
        let count = array.shape().iter().fold(1, |count, &size| size.saturating_mul(count));
        assert_eq!(array.bytes().len(), count as usize * array.dtype().size(), "{array:?}");
        assert!(array.dtype() != DType::BOOL || array.bytes().iter().all(|&byte| byte <= 1));
    }
    if let Some((name, array)) = tensors.last() {
        assert_eq!(&formats::read_tensor(files, "store://bucket/input", name).unwrap(), array);
    }
    true
}

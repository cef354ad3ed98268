//! Hands a target to libFuzzer.

use std::ffi::{CString, c_char, c_int};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::{env, ptr};

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

use crate::Target;

static TARGET: OnceLock<&Target> = OnceLock::new();

fuzz_target!(|data: &[u8]| {
    (TARGET.wait().check)(data);
});

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let random = &mut Rng::with_seed(seed.into());
    let mutator = TARGET.wait().mutator.filter(|_| random.u8(..8) > 0);
    match mutator.map(|mutate| mutate(&data[..size], random)) {
        Some(mutated) if mutated.len() <= most => {
            data[..mutated.len()].copy_from_slice(&mutated);
            mutated.len()
        }
        _ => fuzzer_mutate(data, size, most),
    }
});

type TestOne = unsafe extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(count: *mut c_int, all: *mut *mut *mut c_char, test: TestOne) -> c_int;
}

unsafe extern "C" fn test_one(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes one input.
    unsafe { libfuzzer_sys::test_input_wrap(data, size) }
}

pub fn run(target: &'static Target) -> ExitCode {
    TARGET.get_or_init(|| target);
    let words =
        env::args().map(|word| CString::new(word).expect("an argument has no NUL").into_raw());
    let mut words: Vec<_> = words.chain([ptr::null_mut()]).collect();
    let (mut count, mut all) = (words.len() as c_int - 1, words.as_mut_ptr());
    // SAFETY: these are a C program's arguments, and outlive the call.
    ExitCode::from(unsafe { LLVMFuzzerRunDriver(&mut count, &mut all, test_one) } as u8)
}

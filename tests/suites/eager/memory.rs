//! What training keeps, on the device and on the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::thread;

use plugbay::{Array, Bytes, DType, Tape, custom_gradient};
use plugbay_tests::gradients::random;

use super::*;

thread_local! {
    /// The bytes that this thread has allocated, less those that it has freed.
    static HELD: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn memory_stays_flat_over_ten_thousand_training_steps() -> Result<()> {
    let cpu = isolated().threads(NonZeroUsize::MIN).build()?.device("cpu")?;
    let mut weights =
        [random(&cpu, 1, &[8, 16], (-0.3, 0.3))?, random(&cpu, 2, &[16, 3], (-0.3, 0.3))?];
    let (mut heap, mut device, mut losses) = ([0; 10], [0; 10], [0.0; 10]);
    for step in 0..10_000 {
        // Neither the batch's size nor the rate stays the same, so whatever is cached by them is tried too.
        let x = random(&cpu, step, &[4 + step as i64 % 7, 8], (-1.0, 1.0))?;
        let (labels, rate) = (x.slice(1, ..3)?.argmax(1)?, 0.1 - step as f64 * 1e-6);
        let tape = Tape::new();
        weights.iter().try_for_each(|weight| tape.watch(weight))?;
        let loss = tape.record(|| {
            x.matmul(&weights[0])?
                .apply("Elu", &[], &[])?
                .matmul(&weights[1])?
                .cross_entropy(&labels)
        })?;
        let gradients = tape.gradient(&loss, &weights.each_ref())?;
        for (weight, gradient) in weights.iter_mut().zip(gradients) {
            *weight = (&*weight - gradient * rate)?;
        }
        let (tenth, memory) = (step as usize / 1000, cpu.memory()?);
        heap[tenth] = heap[tenth].max(HELD.get());
        device[tenth] = device[tenth].max(memory.in_use + memory.cached);
        losses[tenth] += loss.item()? / 1000.0;
    }
    println!("the most bytes in each thousand steps: heap {heap:?}, device {device:?}");
    assert!(losses[9] < losses[0] / 2.0, "{losses:?}");
    // A leak of 8 bytes a step would add 64,000.
    assert!(heap[9] - heap[1] < 16_000 && device[9] == device[1], "{heap:?} {device:?}");
    Ok(())
}

#[test]
fn a_million_ops_are_differentiated_and_dropped_on_a_small_stack() {
    let chain = |tape: Tape, differentiate: bool| -> Result<()> {
        let (cpu, rate) = (cpu(), 1.000_001_f64);
        let (x, factor) = (cpu.tensor_of(&[], [1.0])?, cpu.tensor_of(&[], [rate])?);
        tape.watch(&x)?;
        let y = tape.record(|| (0..1_000_000).try_fold(x.clone(), |y, _| y * &factor))?;
        if differentiate {
            let gradient = tape.gradient(&y, &[&x])?[0].item()?;
            assert!((gradient / rate.powi(1_000_000) - 1.0).abs() < 1e-9, "{gradient}");
        }
        Ok(())
    };
    let both = move || chain(Tape::new(), true).and_then(|()| chain(Tape::persistent(), false));
    thread::Builder::new().stack_size(256 << 10).spawn(both).unwrap().join().unwrap().unwrap();
}

#[test]
fn a_one_shot_tape_frees_activations_on_the_way_back_and_keeps_only_those_it_needs() -> Result<()> {
    const MIB: u64 = 1 << 20;
    // The mebibytes in use after the way forward, and when the way back reaches the start.
    let in_use = |tape: Tape| -> Result<[u64; 2]> {
        let (cpu, at_start) = (cpu(), Arc::new(Mutex::new(0)));
        let x = vector(&cpu, &[0.5]).expand(&[MIB as i64 / 4])?;
        tape.watch(&x)?;
        let probe = Arc::clone(&at_start);
        let backward = move |_: &[Tensor], _: &[Tensor], g: &[Tensor]| {
            *probe.lock().unwrap() = g[0].device().memory()?.in_use;
            Ok(vec![Some(g[0].clone())])
        };
        let loss = tape.record(|| {
            let first = custom_gradient(&[&x], |x| Ok(x.to_vec()), backward)?.remove(0);
            // Of each three results, only Tanh's is read again.
            (0..20).try_fold(first, |y, _| ((y + 1.0)? * 0.5)?.tanh())?.sum(&[], false)
        })?;
        let forward = cpu.memory()?.in_use;
        tape.gradient(&loss, &[&x])?;
        Ok([forward / MIB, *at_start.lock().unwrap() / MIB])
    };
    assert_eq!(in_use(Tape::new())?, [20, 1]);
    assert_eq!(in_use(Tape::persistent())?, [20, 21]);
    Ok(())
}

#[test]
fn a_slice_that_is_handed_over_does_not_keep_the_rest_of_its_buffer() -> Result<()> {
    const PART: usize = 1 << 20;
    let cpu = isolated().threads(NonZeroUsize::MIN).build()?.device("cpu")?;
    let before = HELD.get();
    let whole = Bytes::from(Vec::from_iter((0..16 * PART).map(|at| (at / PART) as u8)));
    let start = 5 * PART + whole.as_ptr().align_offset(4096);
    let wanted = whole[start..][..PART].to_vec();
    let part = Array::from_bytes(DType::U8, &[PART as i64], whole.slice(start..start + PART))?;
    let tensor = cpu.upload(&part)?;
    drop((whole, part));
    let mut bytes = tensor.into_bytes()?;
    assert!(bytes.as_mut() == wanted);
    assert!(HELD.get() - before < 3 * PART as isize);
    Ok(())
}

//! The cost of one eager op: an Add of four floats through the cpu plugin's `.so`, result dropped.
//! It is timed beside the same add into a new `Vec` with no dispatch, and under a tape.

use std::hint::black_box;
use std::time::Instant;

use plugbay::{Array, Result, Tape, Tensor};
use plugbay_tests::{built, isolated};

const ROUNDS: usize = 301;
const BATCHES: u32 = 10;
/// Each tape records this many ops. Making it and dropping it count too.
const CALLS: u32 = 1000;

fn nanoseconds_each(batch: &dyn Fn()) -> f64 {
    let start = Instant::now();
    (0..BATCHES).for_each(|_| batch());
    start.elapsed().as_secs_f64() * 1e9 / f64::from(BATCHES * CALLS)
}

fn repeat(call: impl Fn() -> Result<Tensor>) {
    (0..CALLS).for_each(|_| assert!(call().is_ok()));
}

fn main() -> Result<()> {
    let runtime =
        isolated().linked_plugins(false).plugin(built("libplugbay_plugin_cpu.so")).build()?;
    let cpu = runtime.device("cpu")?;
    let (a, b) = (vec![1.0_f32, 2.0, 3.0, 4.0], vec![10.0_f32, 20.0, 30.0, 40.0]);
    let (x, y) = (cpu.upload(&Array::vector(a.clone()))?, cpu.upload(&Array::vector(b.clone()))?);
    let by_name = || cpu.call(black_box("Add"), black_box(&[&x, &y]), &[]);
    let plain = || black_box(&a).iter().zip(black_box(&b)).map(|(a, b)| a + b).collect::<Vec<_>>();
    assert_eq!(by_name()?.to_vec::<f32>()?, plain());
    let taped = |call: &dyn Fn() -> Result<Tensor>| {
        let tape = Tape::new();
        tape.watch(&x).and(tape.watch(&y)).expect("they are floats");
        tape.record(|| repeat(call));
    };
    let (add, multiply) = (|| black_box(&x) + black_box(&y), || black_box(&x) * black_box(&y));

    // Each is compared with the one of this index.
    let works: [(&str, usize, &dyn Fn()); 7] = [
        ("into a new Vec", 0, &|| (0..CALLS).for_each(|_| drop(black_box(plain())))),
        ("Add, by name", 0, &|| repeat(by_name)),
        ("x + y", 0, &|| repeat(add)),
        ("x + y, taped", 2, &|| taped(&add)),
        ("x * y", 0, &|| repeat(multiply)),
        ("x * y, taped, which keeps both", 4, &|| taped(&multiply)),
        ("x + 1.0, which broadcasts", 0, &|| repeat(|| black_box(&x) + 1.0)),
    ];
    let rounds: Vec<_> = (0..ROUNDS).map(|_| works.map(|work| nanoseconds_each(work.2))).collect();
    let median = |figure: &dyn Fn(&[f64; 7]) -> f64| {
        let mut figures: Vec<_> = rounds.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[ROUNDS / 2]
    };
    for (index, (name, peer, _)) in works.into_iter().enumerate() {
        let time = median(&|round| round[index]);
        let ratio = median(&|round| round[index] / round[peer]);
        println!("{name:32}{time:6.0} ns{ratio:6.2} times {}", works[peer].0);
    }
    Ok(())
}

//! The cost of one eager op: an Add of four floats through the cpu plugin's `.so`, result dropped,
//! beside the same add into a new `Vec` with no dispatch.

use std::hint::black_box;
use std::time::Instant;

use plugbay::{Array, Result};
use plugbay_tests::{built, isolated};

const ROUNDS: usize = 31;
const CALLS: u32 = 100_000;

fn nanoseconds_each(mut call: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..CALLS).for_each(|_| call());
    start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn main() -> Result<()> {
    let runtime =
        isolated().linked_plugins(false).plugin(built("libplugbay_plugin_cpu.so")).build()?;
    let cpu = runtime.device("cpu")?;
    let (a, b) = (vec![1.0_f32, 2.0, 3.0, 4.0], vec![10.0_f32, 20.0, 30.0, 40.0]);
    let (x, y) = (cpu.upload(&Array::vector(a.clone()))?, cpu.upload(&Array::vector(b.clone()))?);
    let eager = || cpu.call(black_box("Add"), black_box(&[&x, &y]), &[]);
    let plain = || black_box(&a).iter().zip(black_box(&b)).map(|(a, b)| a + b).collect::<Vec<_>>();
    assert_eq!(eager()?.to_array()?.to_vec::<f32>()?, plain());

    let round = |_| {
        (
            nanoseconds_each(|| assert!(eager().is_ok())),
            nanoseconds_each(|| drop(black_box(plain()))),
        )
    };
    let (ours, theirs) = (0..ROUNDS).map(round).unzip();
    let (ours, theirs) = (median(ours), median(theirs));
    println!(
        "eager add of 4 floats: {ours:.0} ns; into a new Vec: {theirs:.1} ns; ratio {:.1}",
        ours / theirs
    );
    Ok(())
}

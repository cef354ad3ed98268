//! Inputs on different devices, and synchronous mode.

use std::process::Command;
use std::{env, panic, thread};

use plugbay::{Code, Placement, Tape, synchronous};

use super::*;

#[test]
fn an_op_runs_on_the_first_input_that_is_not_on_the_cpu() -> Result<()> {
    let [on_cpu, first, second] = three().map(|device| vector(&device, &[1.0]));
    for (a, b, name) in
        [(&on_cpu, &second, "queue:1"), (&first, &second, "queue:0"), (&second, &on_cpu, "queue:1")]
    {
        let sum = (a + b)?;
        assert_eq!((sum.device().name(), floats(&sum)), (name, vec![2.0]));
    }
    Ok(())
}

#[test]
fn refusing_names_both_devices_and_spares_what_is_explicit() -> Result<()> {
    let [cpu, queue, _] = devices(&with_queue(&[]).placement(Placement::Refuse).build()?);
    let (here, there) = (vector(&cpu, &[1.0, 2.0]), vector(&queue, &[3.0, 4.0]));
    let error = failure(&here + &there, &["Add runs on queue:0", "input 0 is on cpu:0", "`to`"]);
    assert_eq!(error.code(), Code::FailedPrecondition);
    failure(cpu.call("Neg", &[&there], &[]), &["Neg runs on cpu:0"]);
    assert_eq!(floats(&(here.to(&queue)? + &there)?), [4.0, 6.0]);
    assert_eq!(floats(&queue.new_stream()?.call("Neg", &[&there], &[])?), [-3.0, -4.0]);
    assert_eq!((there.reshape(&[2, 1])?.sum(&[0], false)? * 2.0)?.item()?, 14.0);

    let tape = Tape::new();
    tape.watch(&here)?;
    let loss = tape.record(|| (here.to(&queue)? * &there)?.mean(&[], false))?;
    let gradient = tape.gradient(&loss, &[&here])?.remove(0);
    assert_eq!((gradient.device().name(), floats(&gradient)), ("cpu:0", vec![1.5, 2.0]));
    Ok(())
}

#[test]
fn an_override_is_for_one_thread_and_ends_with_its_scope() {
    let [a, b, _] = three().map(|device| vector(&device, &[1.0]));
    let copies = || (&a + &b).is_ok();
    Placement::Refuse.scope(|| {
        assert!(!copies() && Placement::Copy.scope(copies) && !copies());
        assert!(thread::scope(|scope| scope.spawn(copies).join().unwrap()));
    });
    assert!(copies());
    panic::catch_unwind(|| Placement::Refuse.scope(|| panic::resume_unwind(Box::new(()))))
        .unwrap_err();
    assert!(copies());
}

#[test]
fn warning_copies_and_says_so_once() {
    const NAME: &str = "placement::warning_copies_and_says_so_once";
    if env::var_os("IN_CHILD").is_some() {
        let [a, b, _] = three().map(|device| vector(&device, &[1.0]));
        return (0..3)
            .for_each(|_| assert_eq!(floats(&Placement::Warn.scope(|| &a + &b).unwrap()), [2.0]));
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env("IN_CHILD", "1")
        .output()
        .unwrap();
    assert!(child.status.success());
    let warning = "plugbay: Add runs on queue:0, but input 0 is on cpu:0, so it is copied\n";
    assert_eq!(String::from_utf8_lossy(&child.stderr), warning);
}

#[test]
fn in_synchronous_mode_bad_data_fails_the_op_that_met_it() -> Result<()> {
    let lookup = |builder: RuntimeBuilder| {
        let queue = builder.build().unwrap().device("queue").unwrap();
        move || vector(&queue, &[1.0, 2.0]).gather(0, &queue.tensor_of(&[1], [2_i64])?)
    };
    let (late, prompt) = (lookup(with_queue(&[])), lookup(with_queue(&[]).synchronous(true)));
    failure(late()?.to_array(), &["Gather", "out of range"]);
    failure(synchronous(true, &late), &["Gather", "out of range"]);
    failure(prompt(), &["Gather", "out of range"]);
    assert!(late().is_ok() && synchronous(false, &prompt).is_ok());
    Ok(())
}

#[test]
fn in_synchronous_mode_a_lost_device_is_laid_to_the_op_that_lost_it() -> Result<()> {
    let queue = with_queue(&[("lose_on", "Exp"), ("delay_us", "20000")])
        .synchronous(true)
        .build()?
        .device("queue")?;
    let x = vector(&queue, &[1.0]);
    let doubled = (&x + &x)?;
    failure(doubled.exp(), &["Exp", "fell off the bus"]);
    Ok(())
}

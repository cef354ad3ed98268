//! One plan with a Loop and an If in it, run from many threads.

use std::thread;

use plugbay::{Cancellation, Code, Model, PlanOptions};
use plugbay_tests::isolated;

use crate::{cpu, queue, tensor, values};

/// A length-delimited protobuf field, numbered as in `onnx.proto`.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let (content, length) = (content.as_ref(), content.as_ref().len());
    [&[number << 3 | 2, length as u8 | 0x80, (length >> 7) as u8], content].concat()
}

fn names(number: u8, names: &str, wrap: impl Fn(&str) -> Vec<u8>) -> Vec<u8> {
    names.split_terminator(',').flat_map(|name| field(number, wrap(name))).collect()
}

fn node(op: &str, inputs: &str, outputs: &str, graphs: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let attribute =
        |(name, graph): &(&str, _)| field(5, [field(1, name), field(6, graph)].concat());
    let [inputs, outputs] = [(1, inputs), (2, outputs)].map(|(n, all)| names(n, all, |s| s.into()));
    let attributes = graphs.iter().flat_map(attribute).collect();
    field(1, [inputs, outputs, field(4, op), attributes].concat())
}

/// Its inputs are declared as `int64` scalars.
fn graph(inputs: &str, nodes: &[Vec<u8>], outputs: &str) -> Vec<u8> {
    let scalar = field(2, field(1, [vec![8, 7], field(2, "")].concat()));
    let inputs = names(11, inputs, |name| [field(1, name), scalar.clone()].concat());
    [inputs, nodes.concat(), names(12, outputs, |name| field(1, name))].concat()
}

/// `n` times, adds the turn's number to a total that is under `x`, and takes `x` from any other.
fn model() -> Model {
    let branches = [("then_branch", "Add", "s,i"), ("else_branch", "Sub", "s,x")]
        .map(|(name, op, inputs)| (name, graph("", &[node(op, inputs, "r", &[])], "r")));
    let turn = [node("Less", "s,x", "under", &[]), node("If", "under", "t", &branches)];
    let body = [("body", graph("i,c,s", &turn, "c,t,t"))];
    let main = graph("n,x", &[node("Loop", "n,,x", "last,all", &body)], "all");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [vec![8, 8], field(7, main), field(8, [16, 18])].concat()).unwrap();
    Model::load(&isolated().build().unwrap(), file.path()).unwrap()
}

#[test]
fn threads_share_a_plan_whose_loop_takes_other_turns_and_branches_for_each() {
    let model = model();
    for device in [cpu(), queue("Copy,Add,Sub")] {
        let plan = model.plan(&device, &PlanOptions::default()).unwrap();
        let check = |n: i64, x: i64| {
            let inputs = [("n", n), ("x", x)].map(|(name, v)| (name, tensor(&device, &[], &[v])));
            let expected = (0..n).scan(x, |total, turn| {
                *total += if *total < x { turn } else { -x };
                Some(*total)
            });
            assert_eq!(values::<i64>(&plan.run(&inputs).unwrap()[0].1), Vec::from_iter(expected));
        };
        thread::scope(|scope| {
            for x in 3..7 {
                scope.spawn(move || (0..25).for_each(|n| check(n, x)));
            }
        });
    }
}

#[test]
fn a_loop_that_would_not_end_is_cancelled_from_another_thread() {
    let (device, cancellation) = (cpu(), Cancellation::default());
    let plan = model().plan(&device, &PlanOptions::default()).unwrap();
    let inputs = [("n", i64::MAX), ("x", 5)].map(|(name, v)| (name, tensor(&device, &[], &[v])));
    let idle = device.memory().unwrap().in_use;
    let error = thread::scope(|scope| {
        let run = scope.spawn(|| cancellation.scope(|| plan.run(&inputs)));
        // The scan output takes memory as the turns go by.
        while device.memory().unwrap().in_use < idle + 4096 && !run.is_finished() {
            thread::yield_now();
        }
        cancellation.cancel();
        run.join().unwrap().unwrap_err()
    });
    assert_eq!(error.code(), Code::Cancelled);
    assert_eq!(device.memory().unwrap().in_use, idle);
}

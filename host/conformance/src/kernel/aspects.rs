//! The cases that each kernel gets, chosen by what it declares.

use plugbay_api::raw::{
    PLUGBAY_KERNEL_CHANNELS_LAST, PLUGBAY_KERNEL_DEFINES_OUTPUTS, PLUGBAY_KERNEL_RECORDABLE,
};

use super::layout::Order;
use super::problem::{Problem, Set};
use super::session::Session;
use super::target::Target;
use super::trial::{Offsets, Plan};
use crate::{Stop, Verdict};

/// A case's name, whether a kernel gets it, and the case.
type Aspect = (&'static str, fn(&Target) -> bool, fn(&Session) -> Verdict);

pub(super) const ASPECTS: &[Aspect] = &[
    ("shapes", |target| target.family.is_some(), at_offset_zero),
    ("examples", |target| target.family.is_none(), at_offset_zero),
    ("offsets", |_| true, offsets),
    ("strides", Target::is_strided, |session| strides(session, Order::STRIDED)),
    (
        "broadcasts",
        |target| target.is_strided() && target.family.is_some(),
        |session| strides(session, Order::BROADCAST),
    ),
    ("channels-last", gets_channels_last, channels_last),
    ("empty-inputs", |target| target.has(Set::Empty), |session| session.run(&[Set::Empty], &plain)),
    ("edge-values", |target| target.has(Set::Edges), |session| session.run(&[Set::Edges], &plain)),
    ("uneven-values", |target| target.has(Set::Uneven), uneven_values),
    ("bad-data", |target| target.has(Set::Bad), bad_data),
    ("in-place", |target| target.kernel.table().in_place_inputs != 0, in_place),
    ("constants", |target| target.kernel.table().create.is_some(), constants),
    ("replays", is_recorded, |session| session.replay(&[Set::Bad, Set::Ordinary], &plain)),
    ("concurrent-calls", |_| true, |session| session.run_concurrently(&every_third)),
];

/// Whether the host would record the kernel, on a device that can.
fn is_recorded(target: &Target) -> bool {
    let flags =
        target.kernel.table().flags & (PLUGBAY_KERNEL_RECORDABLE | PLUGBAY_KERNEL_DEFINES_OUTPUTS);
    flags == PLUGBAY_KERNEL_RECORDABLE && target.kernel.native_interface() != "host.v1"
}

/// Whether the host would give the kernel such an output.
fn gets_channels_last(target: &Target) -> bool {
    target.kernel.table().flags & PLUGBAY_KERNEL_CHANNELS_LAST != 0
        && target.is_strided()
        && target.form.can_be_channels_last()
}

fn plain(_: usize, _: &Problem) -> Vec<Plan> {
    vec![Plan::default()]
}

fn every_third(number: usize, _: &Problem) -> Vec<Plan> {
    if number % 3 == 1 { vec![Plan::default()] } else { Vec::new() }
}

/// The inputs that are given, and lie on the device.
fn on_device(problem: &Problem) -> impl Iterator<Item = usize> {
    (0..problem.inputs.len().min(64))
        .filter(|&at| problem.inputs[at].is_some() && !problem.is_host_valued(at))
}

/// Fails for a kernel that the host would never call.
pub(super) fn is_used(session: &Session) -> Verdict {
    let Target { op, info, family, .. } = &session.target;
    let never = |expected: &str, happened: &str| {
        Err(Stop::fail(expected, format_args!("{happened}, so it is never used")))
    };
    let defines = session.launcher.has(PLUGBAY_KERNEL_DEFINES_OUTPUTS);
    if op == "plugbay.Copy" && (defines || !session.target.is_strided()) {
        return never(
            "a Copy kernel to follow strides, and not to define its outputs",
            "its flags differ",
        );
    }
    let trials = session.trials(&[Set::Ordinary], &plain)?;
    if trials.is_empty() && family.is_none() {
        let expected = format_args!(
            "an example of {op} with outputs that are not empty, in the dtypes {:?}",
            info.dtypes
        );
        return Err(Stop::fail(expected, "it has none, so the kernel cannot be checked"));
    } else if trials.is_empty() {
        return never(
            &format!("dtypes that {op} takes"),
            &format!("the kernel lists only {:?}", info.dtypes),
        );
    }
    if !defines
        && trials
            .iter()
            .flat_map(|trial| &trial.answers)
            .any(|answer| answer.described.contains(&-1))
    {
        let expected = format_args!(
            "PLUGBAY_KERNEL_DEFINES_OUTPUTS, as the shapes of {op} depend on the data"
        );
        return Err(Stop::fail(expected, "the kernel does not have that flag"));
    }
    match session.refusal_of_all(&trials)? {
        // Another of the plugin's kernels may be the one for this machine.
        Some(reason) if !session.is_only_offer => Err(Stop::skip(reason)),
        Some(reason) => Err(Stop::fail(
            format_args!("supports to accept at least one of {} nodes", trials.len()),
            format_args!("it declined them all, so nothing can be checked: {reason}"),
        )),
        None => Ok(()),
    }
}

fn at_offset_zero(session: &Session) -> Verdict {
    let plan = Plan { offsets: Offsets::Zero, ..Plan::default() };
    session.run(&[Set::Ordinary, Set::Large], &|_, _| vec![plan.clone()])
}

fn offsets(session: &Session) -> Verdict {
    session.run(&[Set::Ordinary], &|number, problem| {
        let orders = vec![Order::OddUnits; problem.inputs.len() + 1];
        let shared = on_device(problem).count() > 1 && number % 3 == 2;
        vec![Plan {
            orders,
            offsets: if shared { Offsets::Shared } else { Offsets::Odd },
            ..Plan::default()
        }]
    })
}

/// Gives each input an order, so that over a set each order meets each input and most others.
fn mixed(problem: &Problem, choices: &[Order], turn: usize) -> Vec<Order> {
    let mut orders = vec![Order::Dense; problem.inputs.len()];
    for input in on_device(problem) {
        orders[input] = choices[(turn + input * (1 + turn / choices.len())) % choices.len()];
    }
    orders
}

fn strides(session: &Session, choices: &[Order]) -> Verdict {
    let is_copy = session.target.op == "plugbay.Copy";
    let plan = |turn, problem: &Problem| {
        let mut orders = mixed(problem, choices, turn);
        // Of updates that a broadcast index sends to one place, any may stand.
        let repeats =
            |order| matches!(order, Order::Scalar | Order::Row | Order::Column | Order::Alternate);
        if session.target.op == "plugbay.Scatter" && repeats(orders[1]) {
            orders[1] = Order::Gapped;
        }
        // Only Copy's output is strided, and never backwards.
        let targets = [Order::Dense, Order::Padded, Order::Transposed, Order::Gapped];
        orders.extend(is_copy.then(|| targets[turn % targets.len()]));
        Plan { orders, ..Plan::default() }
    };
    session.run(&[Set::Ordinary], &|number, problem| {
        (0..3).map(|turn| plan(3 * number + turn, problem)).collect()
    })?;
    match session.run(&[Set::Large], &|number, problem| vec![plan(3 * number + 3, problem)]) {
        Err(Stop::Skip(_)) => Ok(()),
        verdict => verdict,
    }
}

/// The output is channels-last, and so are all the inputs or every other one. Weights may be constants.
fn channels_last(session: &Session) -> Verdict {
    let table = session.target.kernel.table();
    session.run(&[Set::Ordinary, Set::Large, Set::Edges], &|number, problem| {
        let mut orders = vec![Order::ChannelsLast; problem.inputs.len() + 1];
        let weights = on_device(problem).skip(1).take(2).map(|input| 1 << input).sum();
        let constants = if table.create.is_some() { weights } else { 0 };
        let in_place = (table.in_place_inputs & 1 == 1 && number % 2 == 0).then_some(0);
        let alike = Plan { orders: orders.clone(), constants, in_place, ..Plan::default() };
        (number % 2..problem.inputs.len()).step_by(2).for_each(|at| orders[at] = Order::Dense);
        vec![alike, Plan { orders, ..Plan::default() }]
    })
}

/// A kernel may choose another algorithm once its weights are constants.
fn uneven_values(session: &Session) -> Verdict {
    let prepares = session.target.kernel.table().create.is_some();
    session.run(&[Set::Uneven], &|_, problem| {
        let constants = on_device(problem).skip(1).map(|input| 1 << input).sum();
        let prepared = (prepares && constants != 0).then(|| Plan { constants, ..Plan::default() });
        prepared.into_iter().chain([Plan::default()]).collect()
    })
}

/// Sound problems follow, to show that the node and the stream still work.
fn bad_data(session: &Session) -> Verdict {
    session.run(&[Set::Bad, Set::Ordinary], &|number, problem| match problem.spoiler {
        Some(_) => plain(number, problem),
        None => every_third(number, problem),
    })
}

fn in_place(session: &Session) -> Verdict {
    let (target, mask) = (&session.target, session.target.kernel.table().in_place_inputs);
    // Broadcasting would change an example's values.
    let others = if target.family.is_some() { Order::BROADCAST } else { Order::STRIDED };
    session.run(&[Set::Ordinary], &|number, problem| {
        let plan = |input| {
            let mut orders =
                if target.is_strided() { mixed(problem, others, number) } else { Vec::new() };
            orders.get_mut(input).into_iter().for_each(|order| *order = Order::Dense);
            Plan { orders, in_place: Some(input), ..Plan::default() }
        };
        on_device(problem).filter(|input| mask >> input & 1 == 1).map(plan).collect()
    })
}

fn constants(session: &Session) -> Verdict {
    let strided = session.target.is_strided();
    session.run(&[Set::Ordinary, Set::Empty], &|number, problem| {
        let bits: Vec<u64> = on_device(problem).map(|input| 1 << input).collect();
        // Each input alone; then all but the first, as a layer's weights are.
        let weights = (bits.len() > 2).then(|| bits[1..].iter().sum());
        let orders = if strided && number % 2 == 1 {
            mixed(problem, Order::STRIDED, number)
        } else {
            Vec::new()
        };
        let plan = |constants| Plan { constants, orders: orders.clone(), ..Plan::default() };
        bits.iter().copied().chain(weights).map(plan).collect()
    })
}

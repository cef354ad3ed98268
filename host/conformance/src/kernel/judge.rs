//! Whether a call gave the right outputs, or reported the bad data that it was given.

use plugbay::{Array, Result};

use super::elements::{Precision, show};
use super::guarded::POISON;
use super::problem::Spoiler;
use super::reference::Answer;
use super::tolerance::{Tolerance, admits};
use super::trial::Trial;
use crate::{Stop, Verdict};

/// `returned` is from `compute`, and `fault` is the fault word, or 0 if there is none.
pub(super) fn outcome(
    trial: &Trial,
    returned: Result<()>,
    fault: u32,
    outputs: &[Option<Array>],
) -> Verdict {
    if let Some(spoiler) = &trial.problem.spoiler {
        return report("compute", spoiler, returned, fault);
    }
    returned.map_err(|error| error.context("compute"))?;
    if fault != 0 {
        return Err(Stop::fail(
            "the fault word to stay 0 on sound data",
            format_args!("it is {fault}"),
        ));
    }
    trial.answers.iter().zip(outputs).enumerate().try_for_each(|(index, (answer, output))| {
        let undefined =
            || Stop::fail(format_args!("define_output for output {index}"), "it was not called");
        compare(&trial.problem.inputs, index, answer, output.as_ref().ok_or_else(undefined)?)
    })
}

/// For a call of `slot` on bad data.
pub(super) fn report(slot: &str, spoiler: &Spoiler, returned: Result<()>, fault: u32) -> Verdict {
    let flaw = &spoiler.flaw;
    match (returned, spoiler.fault) {
        (Err(error), _) if error.is_device_lost() => Err(Stop::fail(
            format_args!("the device to outlive bad data ({flaw})"),
            format_args!("{slot} said that it is lost: {error}"),
        )),
        (Ok(()), Some(wanted)) if fault != wanted => Err(Stop::fail(
            format_args!("an error from {slot}, or {wanted} in the fault word, because {flaw}"),
            match fault {
                0 => "nothing was reported".into(),
                _ => format!("the fault word is {fault}"),
            },
        )),
        _ => Ok(()),
    }
}

pub(super) fn compare(
    inputs: &[Option<Array>],
    index: usize,
    answer: &Answer,
    output: &Array,
) -> Verdict {
    let (wanted, shape, size) = (&answer.values, output.shape(), output.dtype().size());
    if shape != wanted.shape() {
        let expected = format_args!("output {index} to have the shape {:?}", wanted.shape());
        return Err(Stop::fail(expected, format_args!("it was defined as {shape:?}")));
    }
    let element = |array: &Array, at: usize| array.bytes().slice(at * size..(at + 1) * size);
    let count = output.bytes().len() / size;
    let wrong: Vec<_> = match &answer.tolerance {
        Tolerance::Bits if output.bytes() == wanted.bytes() => Vec::new(),
        Tolerance::Bits => {
            (0..count).filter(|&at| element(output, at) != element(wanted, at)).collect()
        }
        Tolerance::Within(bounds) => {
            let (precision, wanted, found) =
                (Precision::of(answer.dtype), wanted.to_f64(), output.to_f64());
            (0..count)
                .filter(|&at| !admits(&precision, wanted[at], bounds[at], found[at]))
                .collect()
        }
    };
    let Some(&first) = wrong.first() else { return Ok(()) };
    let mut position = vec![0; shape.len()];
    shape.iter().zip(&mut position).rev().fold(first as i64, |rest, (size, index)| {
        *index = rest % size;
        rest / size
    });
    let mut expected = format!("output {index} at {position:?} to be {}", show(wanted, first));
    if let Tolerance::Within(bounds) = &answer.tolerance
        && bounds[first] > 0.0
        && wanted.to_f64()[first].is_finite()
    {
        expected += &format!(" ± {:.1e}", bounds[first]);
    }
    let inputs = || inputs.iter().flatten();
    if inputs().all(|input| input.shape() == shape) && inputs().next().is_some() {
        let values: Vec<_> = inputs().map(|input| show(input, first)).collect();
        expected += &format!(" (the inputs there: {})", values.join(", "));
    }
    let mut happened = format!("it is {}", show(output, first));
    if element(output, first).iter().all(|&byte| byte == POISON) {
        happened += ", the poison: it was not written, or came from outside an input";
    }
    Err(Stop::fail(
        expected,
        format_args!("{happened}; {} of {count} elements are wrong", wrong.len()),
    ))
}

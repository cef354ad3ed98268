//! Refusing, by name, the parts of a published schema that are not honoured.

use super::*;

fn unsupported(what: &str, name: &str) -> Error {
    Error::unimplemented(format!("the {what} {name} is not supported; export the model without it"))
}

/// Refuses any of these attributes that does not have its default.
pub(super) fn only_defaults(op: &Op, names: &[&str]) -> Result<()> {
    let mut specs = op.definition.attributes.iter().filter(|spec| names.contains(&&*spec.name));
    match specs.find(|spec| op.get(&spec.name) != Some(&spec.example)) {
        Some(spec) => Err(unsupported("attribute", &spec.name)),
        None => Ok(()),
    }
}

/// Refuses any input from `first` on.
pub(super) fn no_inputs_from(op: &Op, inputs: &[Option<Value>], first: usize) -> Result<()> {
    match (first..inputs.len()).find(|&index| inputs[index].is_some()) {
        Some(index) => Err(unsupported("input", &op.definition.inputs[index].name)),
        None => Ok(()),
    }
}

/// Refuses the last output that the op has.
pub(super) fn no_last_output(op: &Op, name: &str) -> Result<()> {
    if op.outputs == op.definition.outputs { Err(unsupported("output", name)) } else { Ok(()) }
}

/// Refuses any of these attributes that is neither 0 nor 1.
pub(super) fn flags(op: &Op, names: &[&str]) -> Result<()> {
    match names.iter().find(|name| !(0..=1).contains(&op.int(name))) {
        Some(name) => Err(Error::invalid(format!(
            "the attribute {name} is {}, but must be 0 or 1",
            op.int(name)
        ))),
        None => Ok(()),
    }
}

/// Refuses one of two inputs without the other.
pub(super) fn together(op: &Op, inputs: &[Option<Value>], pair: [usize; 2]) -> Result<()> {
    if optional(inputs, pair[0]).is_some() == optional(inputs, pair[1]).is_some() {
        return Ok(());
    }
    let [first, second] = pair.map(|index| &op.definition.inputs[index].name);
    Err(Error::invalid(format!("{first} and {second} go together; give both or neither")))
}

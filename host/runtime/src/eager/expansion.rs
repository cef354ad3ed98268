//! One eager op written as others, for a tape that has no rule for it or a trace that cannot keep it.

use std::sync::Arc;

use super::route_cache::Key;
use super::{Interpreter, Operation, Scope, Tensor, Tensors};
use crate::kernels::rewritten;
use crate::ops::{Builder, Facts, Op, Role};
use crate::{Array, Attribute, Result};

impl Operation<'_> {
    /// Runs the op's lowering or decomposition through `scope`, if it has one. The host-valued
    /// inputs for which `is_variable` is false are taken as constants.
    pub(crate) fn expand(
        &self,
        scope: &Scope,
        is_variable: &dyn Fn(usize) -> bool,
    ) -> Result<Option<Tensors>> {
        let (op, mut key) = (self.op(), Key::default());
        key.of_op(
            self.device.target(),
            op,
            self.inputs.iter().map(|input| input.map(Tensor::operand)),
        );
        let mut facts = Vec::new();
        for (index, input) in self.inputs.iter().enumerate() {
            facts.push(input.map(|tensor| {
                let known = op.definition.role(index) == Role::Host && !is_variable(index);
                let constant = known.then(|| tensor.to_array().ok()).flatten();
                key.bytes(bytemuck::cast_slice(tensor.shape()));
                key.attribute(&constant.clone().map_or(Attribute::Other("variable"), Into::into));
                Facts {
                    ty: Some(tensor.ty()),
                    from_shapes: constant.is_some(),
                    constant,
                    ..Facts::default()
                }
            }));
        }
        let cache = &self.device.routes().expansions;
        let expansion = match cache.get(key.words()) {
            Some(expansion) => expansion,
            None => {
                let expansion = self.expansion(facts).map_err(|error| error.context(op))?;
                let bytes =
                    size_of_val(key.words()) + expansion.as_ref().map_or(0, Interpreter::bytes);
                cache.insert_sized(key.words().into(), expansion.map(Arc::new), bytes)
            }
        };
        let inputs: Vec<_> = self.inputs.iter().flatten().copied().collect();
        let name = || Arc::from(op.to_string());
        let label = self.origin.label.cloned().unwrap_or_else(name);
        let run = |parts: Arc<Interpreter>| parts.run(scope, self.device, &inputs, Some(&label));
        expansion.map(run).transpose().map(|outputs| outputs.map(Tensors::from))
    }

    fn expansion(&self, facts: Vec<Option<Facts>>) -> Result<Option<Interpreter>> {
        let (op, cpu) = (self.op(), self.device.cpu().target());
        let fold = |op: &Op, inputs: &[Option<&Array>]| cpu.fold(op, inputs);
        let mut builder = Builder::new(&fold);
        let inputs: Vec<_> =
            facts.into_iter().map(|facts| facts.map(|facts| builder.input(facts))).collect();
        let outputs = builder.apply(Op::clone(op), &inputs)?;
        let mut program = builder.program;
        program.outputs = outputs.into_vec();
        if let [only] = &program.nodes[..]
            && Arc::ptr_eq(&only.op.definition, &op.definition)
            && only.op.attributes == op.attributes
            && only.inputs.iter().flatten().eq(inputs.iter().flatten())
        {
            let Some(decompose) = op.definition.decompose else { return Ok(None) };
            // A trailing input that was left out has no value, so the two programs' inputs agree.
            let Some(parts) = rewritten(cpu, &program, only, decompose)? else { return Ok(None) };
            program = parts;
        }
        program.outputs.truncate(op.outputs);
        program.prune();
        Ok(Some(Interpreter { program, ..Interpreter::default() }))
    }
}

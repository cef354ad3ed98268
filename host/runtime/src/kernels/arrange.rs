//! Presents a node's inputs to its kernel as the op's form says.

use std::borrow::Cow;

use plugbay_api::raw::{PLUGBAY_KERNEL_STRIDED, PLUGBAY_KERNEL_UNARRANGED};

use super::launch::{Argument, Arguments, Callee};
use super::{OpContext, Source};
use crate::ops::{Action, Arrange, Feed, HostValue, Role, Site, Type};
use crate::tensor::View;
use crate::tensor::shape::{self, Dims};
use crate::{Array, DType, Result};

/// Fills `arguments` with the inputs as the form presents them, and gives the shape that it gives
/// output 0, if that differs. An input whose data is not to be had is described.
#[inline]
pub(super) fn arrange<'a>(
    callee: &Callee,
    context: &OpContext<'_>,
    site: &Site<'_>,
    inputs: &[Option<Source<'a>>],
    output: &[i64],
    arguments: &mut Arguments<'a>,
) -> Result<Option<Dims>> {
    let definition = &site.op.definition;
    let strided = callee.kernel.table.flags & PLUGBAY_KERNEL_STRIDED != 0;
    let argument = |index: usize, feed: Option<&Feed>| -> Result<Argument<'a>> {
        let source = match (feed, inputs.get(index).copied().flatten()) {
            (Some(Feed::Ints(values)), _) if shape::is_known(values) => {
                return Ok(Argument::Host(HostValue::new(&Array::vector(values.to_vec()))));
            }
            (Some(Feed::Ints(values)), _) => {
                return Ok(Argument::Described(Type {
                    dtype: DType::I64,
                    shape: Dims::from_elem(values.len() as i64, 1),
                }));
            }
            (Some(Feed::Numbers(values)), _) => {
                let array = Array::vector(values.clone());
                return Ok(match values.iter().any(|value| value.is_nan()) {
                    true => Argument::Described(Type::of(&array)),
                    false => Argument::Host(HostValue::new(&array)),
                });
            }
            (_, None) => return Ok(Argument::Absent),
            (_, Some(source)) => source,
        };
        let operand = site.input(index);
        let host_valued = definition.role(index) == Role::Host;
        if let Some(array) = operand.value.filter(|_| host_valued) {
            return Ok(Argument::Host(HostValue::new(array)));
        }
        let (shape, settled) = match feed {
            Some(Feed::Input { broadcast, reshape, .. }) => (
                &reshape[..],
                shape::is_known(reshape) && broadcast.as_ref().is_none_or(|to| shape::is_known(to)),
            ),
            _ => (operand.shape, true),
        };
        if !settled || matches!(source, Source::Described(_)) {
            return Ok(Argument::Described(Type { dtype: operand.dtype, shape: shape.into() }));
        }
        let view = context.view(source)?;
        let view =
            feed.map_or(Ok(None), |feed| adapt(context, &view, feed))?.map_or(view, Cow::Owned);
        Ok(Argument::Data(if strided { view } else { context.contiguous(view)? }))
    };
    let is_arranged = callee.kernel.table.flags & PLUGBAY_KERNEL_UNARRANGED == 0;
    match definition.action {
        Action::Kernel(Arrange::With(rule), _) if is_arranged => {
            let arrangement = rule(site, output)?;
            for (index, feed) in arrangement.inputs.iter().enumerate() {
                arguments.push(argument(index, Some(feed))?);
            }
            Ok(Some(arrangement.output))
        }
        action => {
            let broadcasts = is_arranged && matches!(action, Action::Kernel(Arrange::Broadcast, _));
            for (index, input) in site.inputs.iter().enumerate() {
                let differs =
                    broadcasts && input.is_some_and(|input| !input.shape.iter().eq(output));
                let feed = differs.then(|| Feed::broadcast(output.into(), output));
                arguments.push(argument(index, feed.as_ref())?);
            }
            Ok(None)
        }
    }
}

/// The view that a feed asks for, unless that is `view` itself.
fn adapt(context: &OpContext<'_>, view: &View, feed: &Feed) -> Result<Option<View>> {
    let Feed::Input { permute, broadcast, reshape } = feed else { return Ok(None) };
    let mut layout = permute.as_ref().map(|order| view.layout.permuted(order));
    if let Some(shape) = broadcast.as_ref().filter(|shape| shape[..] != *view.shape()) {
        shape::byte_size(view.dtype, shape)?;
        layout = Some(layout.as_ref().unwrap_or(&view.layout).broadcast(shape));
    }
    let changed = layout.map(|layout| view.with_layout(layout));
    let current = changed.as_ref().unwrap_or(view);
    if current.shape() == &reshape[..] {
        Ok(changed)
    } else {
        context.reshape(current, reshape).map(Some)
    }
}

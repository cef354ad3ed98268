//! What a client is told of a plugin, or of one device.

use plugbay_api::raw::PLUGBAY_KERNEL_DEFINES_OUTPUTS;

use super::protocol::{self, Description, OptionSpec, encode_dtype};
use crate::plugin::{CustomOp, Kernel, Offer};
use crate::{Attribute, Device, DeviceInfo};

pub(super) fn plugin(offer: &Offer) -> Description {
    let option = |it: &crate::OptionInfo| OptionSpec {
        key: it.key.clone(),
        about: it.description.clone(),
        secret: it.is_secret,
    };
    Description {
        name: offer.plugin.name.clone(),
        version: offer.plugin.version.clone(),
        about: offer.plugin.description.clone(),
        options: offer.options.iter().map(option).collect(),
        device_kinds: offer.kinds.iter().map(|kind| kind.name.clone()).collect(),
        devices: Vec::new(),
        kernels: offer.kernels.iter().map(|it| kernel(it)).collect(),
        ops: offer.ops.iter().map(|it| custom_op(it)).collect(),
        schemes: (offer.schemes.iter())
            .map(|it| protocol::Scheme {
                name: it.name.clone(),
                capabilities: it.table.capabilities,
            })
            .collect(),
        connectors: offer.connectors.iter().map(|it| it.scheme.clone()).collect(),
    }
}

/// An open device, with every kernel that it could use and every op that a plugin has added.
pub(super) fn device(device: &Device) -> Description {
    let (instance, registry) = (&device.queue().instance, device.registry());
    let mut kernels = registry.kernels_where(&instance.kind, |_| true);
    kernels.retain(|it| {
        it.native_interface.is_empty() || instance.extension(&it.native_interface).is_some()
    });
    let mut ops: Vec<_> =
        registry.custom_ops_where(|_| true).iter().map(|it| custom_op(it)).collect();
    // Of one form, the best plugin's stays.
    ops.sort_by_key(|it| (it.domain.clone(), it.name.clone(), it.form));
    ops.dedup_by_key(|it| (it.domain.clone(), it.name.clone(), it.form));
    let mut own = info(&instance.info);
    if let Some(quota) = instance.quota.as_ref().filter(|quota| quota.limit < u64::MAX) {
        let total = Some(own.total_memory).filter(|&total| total > 0);
        own.total_memory = total.unwrap_or(u64::MAX).min(quota.limit);
        own.largest_allocation = own.largest_allocation.min(own.total_memory);
    }
    let kernels = kernels.iter().map(|it| kernel(it)).collect();
    Description { devices: vec![own], kernels, ops, ..Description::default() }
}

pub(super) fn info(info: &DeviceInfo) -> protocol::Device {
    let DeviceInfo { total_memory, largest_allocation, .. } = *info;
    protocol::Device {
        about: info.description.clone(),
        total_memory,
        largest_allocation,
        most_buffers: 0,
    }
}

fn kernel(kernel: &Kernel) -> protocol::Kernel {
    protocol::Kernel {
        domain: kernel.domain.clone(),
        op: kernel.op.clone(),
        form: kernel.table.form,
        device_kind: kernel.device_kind.clone(),
        native_interface: kernel.native_interface.clone(),
        dtypes: kernel.dtypes.iter().copied().map(encode_dtype).collect(),
        defines_outputs: kernel.table.flags & PLUGBAY_KERNEL_DEFINES_OUTPUTS != 0,
        selective: kernel.table.supports.is_some(),
    }
}

fn custom_op(op: &CustomOp) -> protocol::CustomOp {
    let attributes = op.attributes.iter().map(|(name, default, required)| {
        let default = Attribute::declared(default.clone());
        protocol::Attribute {
            required: *required,
            ..protocol::Attribute::new(name.clone(), default.to_abi())
        }
    });
    protocol::CustomOp {
        domain: op.domain.clone(),
        name: op.name.clone(),
        form: op.table.form,
        flags: op.table.flags,
        required_inputs: op.table.required_inputs,
        optional_inputs: op.table.optional_inputs,
        outputs: op.table.output_count,
        attributes: attributes.collect(),
        host_inputs: op.table.host_inputs,
        examples: op.examples.clone(),
    }
}

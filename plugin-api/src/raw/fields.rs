//! Every field of the ABI, with the offset and size that it has in this build. Generated.

use super::*;

const fn size_of_field<S, F>(_: fn(&S) -> &F) -> u32 {
    size_of::<F>() as u32
}

macro_rules! fields {
    ($($name:ident { $($field:ident)* })*) => {
        &[$($(PlugbayField {
            name: PlugbayStr::new(concat!(stringify!($name), ".", stringify!($field)).as_bytes()),
            offset: std::mem::offset_of!($name, $field) as u32,
            size: size_of_field(|value: &$name| &value.$field),
        },)*)*]
    };
}

/// What a plugin hands over as `PlugbayPlugin.fields`, and what the host compares that with.
pub const FIELDS: &[PlugbayField] = fields! {
    PlugbayStr { data length }
    PlugbayRange { offset length }
    PlugbayDType { code bits lanes }
    PlugbayError { struct_size code flags message release }
    PlugbayContext { struct_size is_cancelled }
    PlugbayField { name offset size }
    PlugbayPlugin { struct_size abi_major abi_minor name version description minimum_host_minor flags fields field_count state destroy }
    PlugbayHost { struct_size abi_major abi_minor declare error log option register_option register_device register_kernel register_op register_filesystem thread_count parallel_for open_uri read_uri close_uri retain release extension }
    PlugbayDeviceInfo { struct_size description total_memory largest_allocation alignment flags }
    PlugbayDeviceSink { struct_size add }
    PlugbayDeviceKind { struct_size name state list open close allocate deallocate write read copy stream_create stream_destroy stream_wait event_record event_poll event_wait event_destroy event_elapsed pinned_allocate pinned_deallocate free_memory extension enter leave }
    PlugbayHostMemory { struct_size address adopt }
    PlugbayTensor { struct_size dtype flags rank shape strides handle offset data }
    PlugbayAttribute { struct_size name kind flags integer number string integers numbers count }
    PlugbayCall { struct_size host device stream native attributes inputs outputs retained attribute_count input_count output_count retained_count in_place fault allocate define_output }
    PlugbayKernel { struct_size domain op form flags device_kind native_interface dtypes dtype_count in_place_inputs state compute supports create destroy }
    PlugbayOp { struct_size domain name form flags required_inputs optional_inputs output_count attribute_count attributes host_inputs state infer }
    PlugbayLocation { struct_size authority path }
    PlugbayEntry { struct_size kind flags name size modified version identity }
    PlugbayEntrySink { struct_size add more }
    PlugbayListRequest { struct_size flags prefix page_token }
    PlugbayWriteRequest { struct_size size_hint mode flags }
    PlugbayFilesystem { struct_size scheme capabilities state open close stat open_reader read close_reader read_ranges map unmap list open_writer write flush commit close_writer remove remove_many make_directory rename copy }
};

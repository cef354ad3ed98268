//! The target for what a plugin declares at load: its versions, its name, and its fields' layout.
//!
//! The input is lines of words. The first has the size of the declaration, the ABI's major version,
//! the oldest minor version of a host, and the name. Each other has a field's offset, size and name.

use std::cell::Cell;

use plugbay_api::raw::*;

use crate::sandbox::{accepted, empty};

thread_local! {
    /// An init takes no argument, so this carries the declaration into it.
    static DECLARED: Cell<*const PlugbayPlugin> = const { Cell::new(std::ptr::null()) };
}

unsafe extern "C" fn init(host: *const PlugbayHost) -> *mut PlugbayError {
    // SAFETY: the host passed its table, and `check` keeps the declaration alive.
    unsafe { (*host).declare.unwrap()(host, DECLARED.get()) }
}

/// A line's first `N` words as numbers, and the rest of it.
fn split<const N: usize>(line: &[u8]) -> ([u32; N], &[u8]) {
    let mut words = line.splitn(N + 1, |&byte| byte == b' ');
    let digit = |sum: u32, &byte: &u8| sum.wrapping_mul(10).wrapping_add((byte & 15).into());
    let numbers = [(); N].map(|()| words.next().unwrap_or_default().iter().fold(0, digit));
    (numbers, words.next().unwrap_or_default())
}

/// A declaration from a newer ABI, which is as long as any that is claimed here.
#[repr(C)]
struct Longer(PlugbayPlugin, [u64; 128]);

pub fn check(input: &[u8]) -> bool {
    let mut lines = input.split(|&byte| byte == b'\n');
    let ([size, abi_major, minimum_host_minor], name) = split(lines.next().unwrap());
    let (size, listed) = (size as usize % 1024, lines.map(split).collect::<Vec<_>>());
    let field = |&([offset, size], name): &([u32; 2], &[u8])| PlugbayField {
        name: PlugbayStr::new(name),
        offset,
        size,
    };
    let fields: Vec<_> = listed.iter().map(field).collect();
    let plugin = PlugbayPlugin {
        struct_size: size as u64,
        abi_major,
        minimum_host_minor,
        name: PlugbayStr::new(name),
        description: PlugbayStr::new(input),
        fields: fields.as_ptr(),
        field_count: fields.len() as u64,
        ..Growable::EMPTY
    };
    let (longer, runtime) = (Longer(plugin, [u64::MAX; 128]), empty().build().unwrap());
    DECLARED.set((&raw const longer).cast());
    // SAFETY: `init` passes on only pointers that are valid, with their true lengths.
    let loaded = accepted(unsafe { runtime.link_plugin(init) });
    assert_eq!(runtime.plugins().len(), usize::from(loaded.is_some()));

    if size >= size_of::<PlugbayPlugin>() {
        let clashes = |&(place, name): &([u32; 2], &[u8])| {
            // SAFETY: the host's own names are static.
            let is_named = |own: &&PlugbayField| unsafe { own.name.bytes() } == name;
            FIELDS.iter().find(is_named).is_some_and(|own| [own.offset, own.size] != place)
        };
        let is_name = name.first().is_some_and(u8::is_ascii_lowercase)
            && name.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
        let suits = abi_major == PLUGBAY_ABI_MAJOR
            && (0..=PLUGBAY_ABI_MINOR).contains(&minimum_host_minor)
            && size % 8 == 0;
        let expected = (is_name && suits && !listed.iter().any(clashes)).then_some(name);
        assert_eq!(loaded.as_ref().map(String::as_bytes), expected);
    }
    loaded.is_some()
}

//! Tells one build of a loaded plugin from another.

use std::ffi::{c_int, c_void};
use std::slice;

use twox_hash::XxHash3_128;

/// A hash of the code and constants of the library or program that has this address, as they are in
/// memory. Its file would not serve: a rebuilt one can take that name while the old code still runs.
pub(super) fn digest(address: usize) -> Option<u128> {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object that stays loaded during the call, and `data` is
        // the pair below.
        let (info, (address, found)) =
            unsafe { (&*info, &mut *data.cast::<(usize, Option<u128>)>()) };
        // SAFETY: as above.
        let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let access = |it: &libc::Elf64_Phdr| it.p_flags & (libc::PF_R | libc::PF_W);
        let fixed =
            headers.iter().filter(|it| it.p_type == libc::PT_LOAD && access(it) == libc::PF_R);
        let ranges = fixed.map(|it| {
            let start = (info.dlpi_addr + it.p_vaddr) as usize;
            start..start + it.p_filesz as usize
        });
        if !ranges.clone().any(|range| range.contains(address)) {
            return 0;
        }
        let mut hasher = XxHash3_128::new();
        for range in ranges {
            // SAFETY: the loader has mapped this segment, readable and never written.
            hasher.write(unsafe { slice::from_raw_parts(range.start as *const u8, range.len()) });
        }
        *found = Some(hasher.finish_128());
        1
    }

    let mut search = (address, None::<u128>);
    // SAFETY: `visit` takes that pair, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

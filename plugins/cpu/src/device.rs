//! Describes the one device: the CPU's name, the SIMD level in use and the system's memory.

use plugbay_api::device::DeviceInfo;

use crate::simd::Simd;

pub fn describe(simd: Simd) -> DeviceInfo {
    let name = model_name().unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH));
    let mut info = DeviceInfo::new(format!("{name} ({simd})"));
    info.total_memory = total_memory();
    info
}

/// Asks the processor, because `/proc/cpuinfo` is slow to read on a machine with many cores.
#[cfg(target_arch = "x86_64")]
fn model_name() -> Option<String> {
    use std::arch::x86_64::__cpuid;

    const HIGHEST_LEAF: u32 = 0x8000_0000;
    const BRAND_LEAVES: [u32; 3] = [0x8000_0002, 0x8000_0003, 0x8000_0004];
    if __cpuid(HIGHEST_LEAF).eax < BRAND_LEAVES[2] {
        return None;
    }
    let words = BRAND_LEAVES.map(__cpuid).map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let text = String::from_utf8_lossy(bytemuck::bytes_of(&words));
    let name = text.split('\0').next()?.trim();
    (!name.is_empty()).then(|| name.to_owned())
}

#[cfg(not(target_arch = "x86_64"))]
fn model_name() -> Option<String> {
    let text = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = text.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// In bytes, or 0 if the system does not say.
fn total_memory() -> u64 {
    // SAFETY: `sysconf` takes any name and touches no memory of ours.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).unwrap_or(0);
    ask(libc::_SC_PHYS_PAGES).saturating_mul(ask(libc::_SC_PAGESIZE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_description_names_the_level_and_the_memory() {
        let info = describe("portable".parse().unwrap());
        assert!(info.description.ends_with(" (portable)"), "{}", info.description);
        assert!(info.total_memory > 1 << 20);
    }
}

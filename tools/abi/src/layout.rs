//! Reads abi_stable's type layouts, and refuses a struct that breaks the rules of growth.

use std::collections::{HashMap, HashSet};
use std::ffi::c_char;

use abi_stable::StableAbi;
use abi_stable::type_layout::{ReprAttr, TLData, TLField, TLPrimitive, TypeLayout};
use anyhow::{Context, Result, bail, ensure};
use plugbay_api::raw::{
    PlugbayCompiler, PlugbayCuda, PlugbayHost, PlugbayHostMemory, PlugbayRecorder, PlugbayRemote,
};

use crate::source::{Declaration, Kind, Source};

/// Every struct is reached from one of these: the host's table, and each extension's.
const ROOTS: &[&TypeLayout] = &[
    PlugbayHost::LAYOUT,
    PlugbayHostMemory::LAYOUT,
    PlugbayCuda::LAYOUT,
    PlugbayRecorder::LAYOUT,
    PlugbayCompiler::LAYOUT,
    PlugbayRemote::LAYOUT,
];

const SCALARS: &[&str] = &["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f32", "f64"];

pub struct Struct {
    pub name: &'static str,
    pub frozen: bool,
    pub size: usize,
    pub alignment: usize,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
    pub spelled_type: String,
}

/// Every struct of the ABI, in the order of the source.
pub fn describe_all(source: &Source) -> Result<Vec<Struct>> {
    let mut layouts = HashMap::new();
    ROOTS.iter().for_each(|root| collect(root, &mut layouts));
    let mut structs = Vec::new();
    for item in source.items() {
        let Kind::Struct(declaration) = &item.kind else { continue };
        let layout = layouts.get(&*item.name).with_context(|| {
            format!("no slot uses {}; add it to ROOTS in {}", item.name, file!())
        })?;
        structs.push(describe(layout, declaration, &source.growable).context(item.name.clone())?);
    }
    Ok(structs)
}

/// Finds the structs that `layout` leads to, through fields, pointers and functions.
fn collect(layout: &'static TypeLayout, found: &mut HashMap<&'static str, &'static TypeLayout>) {
    if let Some((_, target)) = pointer(layout) {
        return collect(target, found);
    }
    let TLData::Struct { fields } = layout.data() else { return };
    if found.insert(layout.name(), layout).is_some() {
        return;
    }
    for field in fields.iter() {
        collect(field.layout(), found);
        for function in field.function_range().iter() {
            let used = function.param_type_layouts.iter().chain(function.return_type_layout());
            used.for_each(|layout| collect(layout(), found));
        }
    }
}

fn describe(
    layout: &'static TypeLayout,
    declaration: &Declaration,
    growable: &HashSet<String>,
) -> Result<Struct> {
    let (TLData::Struct { fields: members }, ReprAttr::C) = (layout.data(), layout.repr_attr())
    else {
        bail!("it must be a #[repr(C)] struct");
    };
    // With no padding, each field starts where the last one ended.
    let (mut fields, mut offset) = (Vec::new(), 0usize);
    for member in members.iter() {
        let (name, size) = (member.name(), member.layout().size());
        let aligned = offset.is_multiple_of(member.layout().alignment());
        ensure!(aligned, "there is padding before {name}; fill it with a field");
        let spelled_type = match declaration.hidden.get(name) {
            Some(spelled) => spelled.clone(),
            None => spell_field(&member, growable).context(name)?,
        };
        fields.push(Field { name, offset, size, spelled_type });
        offset += size;
    }
    ensure!(offset == layout.size(), "there is padding at its end; fill it with a field");

    let (name, frozen) = (layout.name(), declaration.frozen);
    if frozen {
        ensure!(!growable.contains(name), "it is frozen, so remove it from raw/growth.rs");
    } else {
        ensure!(
            fields.first().is_some_and(|f| f.name == "struct_size" && f.spelled_type == "u64"),
            "it must start with `struct_size: u64`, or its comment must end in \"Frozen.\""
        );
        ensure!(growable.contains(name), "it is growable, so add it to raw/growth.rs");
    }
    Ok(Struct { name, frozen, size: layout.size(), alignment: layout.alignment(), fields })
}

fn spell_field(field: &TLField, growable: &HashSet<String>) -> Result<String> {
    let by_value = |layout: &'static TypeLayout| {
        let name = layout.name();
        ensure!(!growable.contains(name), "{name} is growable, so it must be behind a pointer");
        spell(layout)
    };
    let Some(function) = field.function_range().iter().next() else {
        return by_value(field.layout());
    };
    ensure!(field.layout().name() == "Option", "a slot must be an Option, so that it can be zero");
    let parameters = (function.param_names.as_str().split(','))
        .zip(function.param_type_layouts.iter())
        .map(|(name, layout)| Ok((name.into(), by_value(layout())?)));
    let result = function.return_type_layout().map(|layout| by_value(layout())).transpose()?;
    Ok(signature(parameters.collect::<Result<_>>()?, result))
}

fn spell(layout: &'static TypeLayout) -> Result<String> {
    let name = layout.name();
    Ok(match pointer(layout) {
        // Its sign differs between platforms, and the manifest must not.
        Some((access, target)) if target.name() == c_char::LAYOUT.name() => {
            format!("*{access} c_char")
        }
        Some((access, target)) => format!("*{access} {}", spell(target)?),
        None if SCALARS.contains(&name) || name == "c_void" => name.into(),
        None if matches!(layout.data(), TLData::Struct { .. }) => name.into(),
        None => bail!("{name} may not cross the ABI; use a fixed-width number or a raw pointer"),
    })
}

/// Whether a raw pointer is `const` or `mut`, and what it points to.
fn pointer(layout: &'static TypeLayout) -> Option<(&'static str, &'static TypeLayout)> {
    let access = match layout.data() {
        TLData::Primitive(TLPrimitive::ConstPtr) => "const",
        TLData::Primitive(TLPrimitive::MutPtr) => "mut",
        _ => return None,
    };
    Some((access, layout.phantom_fields().get(0)?.layout()))
}

/// Writes a function's type from its parameters' names and types, and its result's type.
pub fn signature(parameters: Vec<(String, String)>, result: Option<String>) -> String {
    let list: Vec<_> = parameters.iter().map(|(name, kind)| format!("{name}: {kind}")).collect();
    let result = result.map(|result| format!(" -> {result}")).unwrap_or_default();
    format!("fn({}){result}", list.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    macro_rules! structs {
        ($($name:ident { $($fields:tt)* })*) => {$(
            #[repr(C)]
            #[derive(StableAbi)]
            struct $name { $($fields)* }
        )*};
    }

    structs! {
        Good {
            struct_size: u64,
            low: u32,
            high: i32,
            slot: Option<unsafe extern "C" fn(this: *const Good, out: *mut *mut f64) -> u32>,
        }
        Gap { struct_size: u64, low: u32, wide: u64 }
        Tail { struct_size: u64, low: u32 }
        Sizeless { flags: u64 }
        Embeds { struct_size: u64, inner: Good }
        Passes { struct_size: u64, slot: Option<extern "C" fn(value: Good)> }
        Native { struct_size: u64, length: usize }
    }

    fn growable<T: StableAbi>(listed: &[&str]) -> Result<Struct> {
        let listed = listed.iter().map(ToString::to_string).collect();
        describe(T::LAYOUT, &Declaration::default(), &listed)
    }

    #[track_caller]
    fn assert_refused<T: StableAbi>(cause: &str) {
        let error = format!("{:#}", growable::<T>(&["Good", T::LAYOUT.name()]).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }

    #[test]
    fn offsets_and_signatures_are_the_compilers() {
        let good = growable::<Good>(&["Good"]).unwrap();
        assert_eq!(good.fields[2].offset, std::mem::offset_of!(Good, high));
        assert_eq!(good.fields[3].offset, std::mem::offset_of!(Good, slot));
        assert_eq!(good.fields[3].spelled_type, "fn(this: *const Good, out: *mut *mut f64) -> u32");
    }

    #[test]
    fn padding_is_refused() {
        assert_refused::<Gap>("padding before wide");
        assert_refused::<Tail>("padding at its end");
    }

    #[test]
    fn a_growable_struct_must_start_with_its_size() {
        assert_refused::<Sizeless>("must start with `struct_size");
    }

    #[test]
    fn a_growable_struct_is_never_held_or_passed_by_value() {
        assert_refused::<Embeds>("inner: Good is growable");
        assert_refused::<Passes>("slot: Good is growable");
    }

    #[test]
    fn a_growable_struct_must_be_listed() {
        assert!(growable::<Good>(&[]).err().unwrap().to_string().contains("raw/growth.rs"));
    }

    #[test]
    fn a_type_of_no_fixed_width_is_refused() {
        assert_refused::<Native>("usize may not cross");
    }
}

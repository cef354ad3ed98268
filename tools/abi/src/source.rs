//! What only the source of `plugbay_api::raw` can tell: the order of its items, the constants'
//! values, and which structs are frozen.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use syn::punctuated::Punctuated;
use syn::{Expr, ExprLit, GenericArgument, Lit, Meta, PathArguments, ReturnType, Token, Type};

use crate::layout::signature;

/// The modules that define the ABI, in the order that the header presents them.
const SECTIONS: &[&str] = &[
    "base.rs",
    "host.rs",
    "device.rs",
    "cuda.rs",
    "kernel.rs",
    "recorder.rs",
    "compiler.rs",
    "remote.rs",
    "filesystem.rs",
];
const SUPPORT: &[&str] = &["mod.rs", "growth.rs", "fields.rs"];

pub struct Source {
    pub sections: Vec<Section>,
    /// The structs that `growth.rs` implements `Growable` for.
    pub growable: HashSet<String>,
}

pub struct Section {
    pub path: PathBuf,
    /// The module's opening sentence.
    pub title: String,
    pub items: Vec<Item>,
}

pub struct Item {
    pub name: String,
    pub kind: Kind,
}

pub enum Kind {
    Constant { spelled_type: String, literal: String, value: u64 },
    Alias { spelled_type: String },
    Struct(Declaration),
}

#[derive(Default)]
pub struct Declaration {
    /// Its comment ends in "Frozen."
    pub frozen: bool,
    /// The types of the fields that are hidden from abi_stable.
    pub hidden: HashMap<String, String>,
}

impl Source {
    pub fn read(folder: &Path) -> Result<Self> {
        for entry in
            fs::read_dir(folder).with_context(|| format!("listing {}", folder.display()))?
        {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let known = SECTIONS.iter().chain(SUPPORT).any(|known| *known == name);
            ensure!(known || !name.ends_with(".rs"), "add {name} to SECTIONS in {}", file!());
        }
        let sections = SECTIONS.iter().map(|name| Section::read(folder.join(name)));
        let mut growable = HashSet::new();
        for item in parse(&folder.join("growth.rs"))?.items {
            if let syn::Item::Macro(call) = item
                && call.mac.path.is_ident("growable")
            {
                let list = Punctuated::<syn::Ident, Token![,]>::parse_terminated;
                growable.extend(call.mac.parse_body_with(list)?.iter().map(ToString::to_string));
            }
        }
        Ok(Self { sections: sections.collect::<Result<_>>()?, growable })
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.sections.iter().flat_map(|section| &section.items)
    }
}

impl Section {
    fn read(path: PathBuf) -> Result<Self> {
        let file = parse(&path)?;
        let items = file.items.iter().filter_map(|item| Item::read(item).transpose());
        let items = items.collect::<Result<_>>().with_context(|| path.display().to_string())?;
        Ok(Self { path, title: comment(&file.attrs), items })
    }
}

impl Item {
    fn read(item: &syn::Item) -> Result<Option<Self>> {
        let (name, kind) = match item {
            syn::Item::Use(_) => return Ok(None),
            syn::Item::Const(item) => {
                let Expr::Lit(ExprLit { lit: Lit::Int(literal), .. }) = &*item.expr else {
                    bail!("{} must be an integer literal", item.ident);
                };
                let (spelled_type, value) = (spell(&item.ty)?, literal.base10_parse()?);
                let literal = literal.to_string().replace('_', "");
                (&item.ident, Kind::Constant { spelled_type, literal, value })
            }
            syn::Item::Type(item) => (&item.ident, Kind::Alias { spelled_type: spell(&item.ty)? }),
            syn::Item::Struct(item) => {
                let mut hidden = HashMap::new();
                for field in item.fields.iter().filter(|field| field.attrs.iter().any(hides)) {
                    let name = field.ident.as_ref().context("a field has no name")?;
                    hidden.insert(name.to_string(), spell(&field.ty)?);
                }
                let frozen = comment(&item.attrs).ends_with("Frozen.");
                (&item.ident, Kind::Struct(Declaration { frozen, hidden }))
            }
            _ => bail!("the ABI may have only constants, structs and function types"),
        };
        Ok(Some(Self { name: name.to_string(), kind }))
    }
}

fn parse(path: &Path) -> Result<syn::File> {
    let read = || anyhow::Ok(syn::parse_file(&fs::read_to_string(path)?)?);
    read().with_context(|| format!("reading {}", path.display()))
}

fn hides(attribute: &syn::Attribute) -> bool {
    matches!(&attribute.meta, Meta::List(list) if list.tokens.to_string().contains("unsafe_change_type"))
}

fn comment(attributes: &[syn::Attribute]) -> String {
    let line = |attribute: &syn::Attribute| match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    };
    let docs = attributes.iter().filter(|attribute| attribute.path().is_ident("doc"));
    docs.filter_map(line).collect::<String>().trim().into()
}

/// Writes a type as the manifest does.
fn spell(written: &Type) -> Result<String> {
    Ok(match written {
        Type::Ptr(pointer) => {
            let access = if pointer.mutability.is_some() { "mut" } else { "const" };
            format!("*{access} {}", spell(&pointer.elem)?)
        }
        Type::BareFn(function) => {
            let parameter = |input: &syn::BareFnArg| {
                let (name, _) = input.name.as_ref().context("a parameter has no name")?;
                Ok((name.to_string(), spell(&input.ty)?))
            };
            let result = match &function.output {
                ReturnType::Default => None,
                ReturnType::Type(_, result) => Some(spell(result)?),
            };
            signature(function.inputs.iter().map(parameter).collect::<Result<_>>()?, result)
        }
        Type::Path(path) => {
            let last = path.path.segments.last().context("a type has no name")?;
            match &last.arguments {
                PathArguments::None => last.ident.to_string(),
                PathArguments::AngleBracketed(inner) if last.ident == "Option" => {
                    match inner.args.first() {
                        Some(GenericArgument::Type(function @ Type::BareFn(_))) => spell(function)?,
                        _ => bail!("only a function can be optional"),
                    }
                }
                _ => bail!("{} has no C equivalent", last.ident),
            }
        }
        _ => bail!("a type has no C equivalent"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_that_takes_a_function_is_spelled_in_full() {
        let written = syn::parse_quote! {
            Option<unsafe extern "C" fn(task: Option<extern "C" fn(i: u64)>, p: *mut c_void) -> u32>
        };
        assert_eq!(spell(&written).unwrap(), "fn(task: fn(i: u64), p: *mut c_void) -> u32");
    }
}

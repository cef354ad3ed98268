//! Writes `plugbay.h`. cbindgen translates each item, and lists all constants before all structs;
//! this puts the items back in the order of the source, so that the header reads as one text.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};

use crate::layout::Struct;
use crate::source::{Item, Kind, Source};

const WIDTH: usize = 100;

pub fn generate(source: &Source, structs: &[Struct]) -> Result<String> {
    let translation = translate(source)?;
    let mut blocks = split(&translation)?;
    let mut body = String::new();
    for item in structs {
        body += &format!("typedef struct {0} {0};\n", item.name);
    }
    for section in &source.sections {
        let rule = "=".repeat(WIDTH - 3);
        body += &format!("\n// {rule}\n// {}\n// {rule}\n", section.title);
        let mut family = None;
        for item in &section.items {
            let block = blocks.remove(&*item.name);
            let block = block.with_context(|| format!("cbindgen left out {}", item.name))?;
            // Constants such as PLUGBAY_CODE_... stand together, with no blank line.
            let previous = std::mem::replace(&mut family, item.name.split('_').nth(1));
            if family.is_none() || family != previous {
                body.push('\n');
            }
            body += &polish(item, block);
            body.push('\n');
        }
    }
    ensure!(blocks.is_empty(), "the ABI uses types that it does not define: {:?}", blocks.keys());

    let fields = structs.iter().flat_map(|item| {
        item.fields
            .iter()
            .map(|field| format!("    PLUGBAY_FIELD({}, {}), \\\n", item.name, field.name))
    });
    Ok(include_str!("../text/plugbay.h.in")
        .replace("@RULES@\n", &commented(include_str!("../text/rules.txt")))
        .replace("@ITEMS@\n", &body)
        .replace("@FIELDS@\n", &fields.collect::<String>()))
}

fn translate(source: &Source) -> Result<String> {
    let mut config = Config {
        language: Language::C,
        style: Style::Type,
        documentation_style: DocumentationStyle::C99,
        no_includes: true,
        line_length: WIDTH,
        tab_width: 4,
        ..Config::default()
    };
    config.export.include = source.items().map(|item| item.name.clone()).collect();
    let builder = Builder::new().with_config(config);
    let builder = source.sections.iter().fold(builder, |all, section| all.with_src(&section.path));
    let mut text = Vec::new();
    builder.generate()?.write(&mut text);
    Ok(String::from_utf8(text)?)
}

/// cbindgen's items, each with its comment, by name.
fn split(translation: &str) -> Result<HashMap<&str, &str>> {
    fn name(block: &str) -> Option<&str> {
        let first = block.lines().find(|line| !line.starts_with("//"))?;
        if let Some(definition) = first.strip_prefix("#define ") {
            definition.split(' ').next()
        } else if first.starts_with("typedef struct") {
            block.rsplit(' ').next()?.strip_suffix(';')
        } else {
            Some(first.split_once("(*")?.1.split_once(')')?.0)
        }
    }
    let blocks = translation.split("\n\n").map(str::trim).filter(|block| !block.is_empty());
    let named = |block| Ok((name(block).with_context(|| format!("unexpected C: {block}"))?, block));
    blocks.map(named).collect()
}

fn polish(item: &Item, block: &str) -> String {
    let name = &item.name;
    match &item.kind {
        // Flags keep their hexadecimal spelling.
        Kind::Constant { literal, value, .. } => {
            block.replace(&format!("#define {name} {value}"), &format!("#define {name} {literal}"))
        }
        // Structs point at each other, so their typedefs all come first.
        Kind::Struct(_) => block
            .replace("typedef struct {", &format!("struct {name} {{"))
            .replace(&format!("}} {name};"), "};"),
        Kind::Alias { .. } => block.into(),
    }
}

fn commented(text: &str) -> String {
    text.lines().map(|line| format!("// {line}").trim_end().to_owned() + "\n").collect()
}

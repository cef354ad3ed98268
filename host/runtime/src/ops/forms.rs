//! Prints `docs/forms.md` from the definitions, and checks them against the committed copy and
//! against each release's.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use super::catalog::BUILTIN;
use super::{Action, Holding};

const MARKER: &str =
    "<!-- Generated from here on: UPDATE_DOCS=1 cargo test --release -p plugbay forms -->\n";

fn generated() -> String {
    let mut forms: BTreeMap<(&str, String), Vec<String>> = BTreeMap::new();
    let mut others: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (name, definition) in BUILTIN.iter() {
        let needs = match definition.action {
            Action::Kernel(_, text) => {
                let shown = definition.attributes.iter().filter(|spec| spec.shown);
                let attributes: Vec<_> =
                    shown.map(|spec| format!("`{}`, {}", spec.name, spec.example.kind())).collect();
                let star = if definition.decompose.is_some() { "\\*" } else { "" };
                forms
                    .entry((text, attributes.join("; ")))
                    .or_default()
                    .push(format!("{name}-{}{star}", definition.form));
                continue;
            }
            Action::Reshape | Action::Describe(_) => "No kernel",
            Action::View(_) | Action::Concat | Action::Splice(_) => "Only `Copy`",
            Action::Container(Holding::Concat) => "Only `Copy`",
            Action::Container(_) => "No kernel",
            Action::Composite | Action::Control => "The ops that they are written in",
        };
        others.entry(needs).or_default().push(name);
    }
    let mut rows: Vec<_> = forms
        .iter()
        .map(|((text, attributes), ops)| {
            format!("| {} | {text} | {attributes} |\n", ops.join(", "))
        })
        .collect();
    rows.sort();
    let mut page = format!(
        "\n| Op and form | Inputs → outputs | Attributes, in order |\n|---|---|---|\n{}",
        rows.concat()
    );
    page += "\n## Ops that have no form\n\n| Ops | What they need of a device |\n|---|---|\n";
    others
        .iter()
        .for_each(|(needs, ops)| writeln!(page, "| {} | {needs} |", ops.join(", ")).unwrap());
    page
}

#[test]
fn the_documented_forms_are_the_defined_ones() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/forms.md");
    let page = fs::read_to_string(&path).unwrap();
    let (head, committed) = page.split_once(MARKER).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(&path, [head, MARKER, &generated()].concat()).unwrap();
    }
    assert_eq!(
        committed,
        generated(),
        "docs/forms.md is out of date; its marker gives the command"
    );
}

/// Each form in a page's table, with the rest of its row.
fn rows(page: &str) -> BTreeMap<&str, &str> {
    let table = page.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    let rows = table.map_while(|row| row.strip_prefix("| ")?.split_once(" | "));
    rows.flat_map(|(forms, rest)| {
        forms.split(", ").map(move |form| (form.trim_end_matches("\\*"), rest))
    })
    .collect()
}

#[test]
fn released_forms_have_not_changed() {
    let page = generated();
    let current = rows(&page);
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../plugin-api/released");
    for release in fs::read_dir(releases).unwrap() {
        let page = fs::read_to_string(release.unwrap().path().join("forms.md")).unwrap();
        let released = rows(&page);
        assert!(released.contains_key("Add-7") && released.contains_key("plugbay.Scatter-1"));
        for (form, row) in released {
            assert_eq!(current.get(form), Some(&row), "{form} is released; add a new form instead");
        }
    }
}

//! A thousand operations while a fifth of all requests fail, checked against a map in memory.

use std::collections::{BTreeMap, BTreeSet};

use plugbay::Code;
use plugbay::fs::{EntryKind, Files, WriteMode};
use serde_json::json;

use crate::double::{Double, noise};
use crate::handles::store;

type Model = BTreeMap<String, Vec<u8>>;

/// Mostly small, but some for each way of uploading.
fn size(random: &mut fastrand::Rng) -> usize {
    match random.u8(..100) {
        0 => random.usize(33 << 20..37 << 20),
        1 => random.usize(9 << 20..12 << 20),
        2..6 => random.usize(1 << 20..3 << 20),
        6..12 => 0,
        _ => random.usize(..5000),
    }
}

fn operate(files: &Files, model: &mut Model, random: &mut fastrand::Rng) {
    let [name, other] = [(); 2].map(|()| format!("d{}/f{}", random.u8(..3), random.u8(..8)));
    let [uri, other_uri] = [&name, &other].map(|name| format!("gs://b/{name}"));
    let (choice, old) = (random.u8(..100), model.get(&name));
    let mut content = || noise(random.u64(..), size(random));
    match (choice, old) {
        (0..20, _) => {
            let content = content();
            files.write(&uri, &content).unwrap();
            model.insert(name, content);
        }
        (20..35, _) => {
            let content = content();
            store(files, &uri, WriteMode::Append, &content).unwrap();
            model.entry(name).or_default().extend(content);
        }
        (35..43, _) => {
            let content = content();
            let made = store(files, &uri, WriteMode::CreateNew, &content);
            assert_eq!(made.err().map(|it| it.code()), old.map(|_| Code::AlreadyExists));
            model.entry(name).or_insert(content);
        }
        (43..50, _) if !model.is_empty() => {
            let entries = files.walk("gs://b").unwrap().into_iter();
            let listed = entries.filter(|entry| entry.kind == EntryKind::File);
            let listed: Vec<_> = listed.map(|it| (it.name, it.size.unwrap() as usize)).collect();
            let expected = model.iter().map(|(name, content)| (name.clone().into(), content.len()));
            assert_eq!(listed, Vec::from_iter(expected));
        }
        (_, None) => assert_eq!(files.read(&uri).unwrap_err().code(), Code::NotFound),
        (50..66, Some(old)) if name != other => {
            model.insert(other, old.clone());
            if choice < 58 {
                return files.copy(&uri, &other_uri).unwrap();
            }
            files.rename(&uri, &other_uri).unwrap();
            model.remove(&name);
        }
        (66..74, _) => {
            files.remove(&uri).unwrap();
            model.remove(&name);
        }
        (74..76, _) => {
            files.remove_all(format!("gs://b/{}", &name[..2])).unwrap();
            model.retain(|kept, _| kept[..2] != name[..2]);
        }
        (76..84, Some(old)) => {
            let start = random.usize(..=old.len());
            let end = random.usize(start..=old.len());
            let ranges = [start as u64..end as u64, 0..start as u64 / 2];
            let pieces = files.open(&uri).unwrap().read_ranges(&ranges).unwrap();
            assert!(pieces == [&old[start..end], &old[..start / 2]], "ranges of {name}");
        }
        (_, Some(old)) => assert!(files.read(&uri).unwrap() == *old, "content of {name}"),
    }
}

#[test]
fn a_thousand_operations_lose_repeat_and_corrupt_nothing_when_a_fifth_of_requests_fail() {
    let double = Double::start();
    let behaviour = json!({
        "fault_rate": 0.2, "seed": 1,
        "page_size": 10, "ragged_pages": true, "partial_chunks": true, "rewrite_calls": 3,
    });
    double.post("/control", behaviour);
    let runtime = double.runtime();
    // With the default of 8, one run in some 500 would meet nine failures in a row.
    let files = runtime.files().with_options("gs", &[("retries", "14")]).unwrap();
    let (mut model, mut random) = (Model::new(), fastrand::Rng::with_seed(1));
    for step in 1..=1000 {
        operate(&files, &mut model, &mut random);
        assert_eq!(double.names(), Vec::from_iter(model.keys().cloned()), "after step {step}");
        if step % 50 == 0 {
            assert!(model.iter().all(|(name, content)| double.content(name) == *content));
        }
    }

    let log = double.log();
    let faults: Vec<_> = log.iter().map(|it| &it["fault"]).filter(|it| !it.is_null()).collect();
    assert!((0.18..0.22).contains(&(faults.len() as f64 / log.len() as f64)));
    assert_eq!(BTreeSet::from_iter(faults.iter().map(ToString::to_string)).len(), 5);
    for request in log.iter().filter(|it| it["method"] == "POST" || it["method"] == "DELETE") {
        let target = request["target"].as_str().unwrap();
        let needs_none =
            ["/batch/", "/o/.plugbay-tmp", "upload_id="].iter().any(|it| target.contains(it));
        assert!(needs_none || target.contains("ifGenerationMatch="), "{target}");
    }
    println!("{} requests, of which {} failed", log.len(), faults.len());
}

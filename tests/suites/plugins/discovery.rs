//! Where plugins are found, and which wins when two claim one thing.

use std::{env, fs};

use plugbay::{PluginSource, PluginStatus, Runtime};
use plugbay_tests::isolated;

use crate::rig::*;

const USER_FOLDER: &str = "home/.local/share/plugbay/plugins";

/// One plugin in each place, best first. Their file names sort the other way.
const PLACES: &[(&str, &str, PluginSource)] = &[
    ("named", "z.so", PluginSource::Explicit),
    ("path2", "y.so", PluginSource::SearchPath),
    ("path1", "x.so", PluginSource::SearchPath),
    (USER_FOLDER, "w.so", PluginSource::UserFolder),
    ("bin", "libplugbay_plugin_v.so", PluginSource::Shipped),
];

#[test]
fn an_earlier_source_shadows_every_later_one() {
    child::run(
        |sandbox, command| {
            for (folder, file, _) in PLACES {
                // It has the name of a linked-in plugin, which comes last of all.
                c::minimal("posix", folder).text("SCHEME", "won").write(sandbox.join(folder), file);
            }
            let folders = ["path2", "path1"].map(|name| sandbox.join(name));
            command.env("PLUGBAY_PLUGIN_PATH", env::join_paths(folders).unwrap());
        },
        |sandbox| {
            for (place, (folder, file, source)) in PLACES.iter().enumerate() {
                let winner = sandbox.join(folder).join(file);
                let runtime = match source {
                    PluginSource::Explicit => Runtime::builder().plugin(&winner).build(),
                    _ => Runtime::new(),
                };
                let runtime = runtime.unwrap();
                assert_eq!(content(&runtime, "won").unwrap(), *folder);

                let mut rivals = runtime.plugins();
                rivals.retain(|info| info.name == "posix");
                let sources = PLACES[place..].iter().map(|place| place.2);
                let expected: Vec<_> = sources.chain([PluginSource::Linked]).collect();
                assert_eq!(rivals.iter().map(|info| info.source).collect::<Vec<_>>(), expected);
                assert_eq!(rivals[0].status, PluginStatus::Loaded);
                for loser in &rivals[1..] {
                    assert_eq!(loser.status, PluginStatus::Shadowed);
                    assert_mentions(&loser.notes[0], &[winner.to_str().unwrap()]);
                }
                fs::remove_file(winner).unwrap();
            }
        },
    );
}

#[test]
fn a_plugin_that_loses_a_scheme_keeps_the_rest() {
    child::run(
        |sandbox, _| {
            c::minimal("user", "user's")
                .text("SCHEME", "both")
                .write(sandbox.join(USER_FOLDER), "u.so");
            let shipped = c::minimal("shipped", "shipped").text("SCHEME", "both");
            shipped.write(sandbox, "bin/libplugbay_plugin_s.so");
        },
        |sandbox| {
            let runtime = Runtime::new().unwrap();
            assert_eq!(content(&runtime, "both").unwrap(), "user's");
            let loser = report(&runtime, "libplugbay_plugin_s.so");
            assert_eq!(loser.status, PluginStatus::Loaded);
            assert_mentions(&loser.notes[0], &["both://", "u.so"]);
            assert_computes(&runtime.device("shipped:0").unwrap());

            // Naming it moves it to the front.
            runtime.load_plugin(sandbox.join("bin/libplugbay_plugin_s.so"), &[]).unwrap();
            assert_eq!(content(&runtime, "both").unwrap(), "shipped");
        },
    );
}

#[test]
fn a_package_ranks_below_the_users_folder_and_a_broken_one_is_skipped() {
    child::run(
        |sandbox, _| {
            c::minimal("first", "user's").write(sandbox.join(USER_FOLDER), "u.so");
            c::minimal("first", "packaged").write(sandbox, "site/first.so");
            c::minimal("second", "packaged").write(sandbox, "site/second.so");
            c::minimal("second", "shipped").write(sandbox, "bin/libplugbay_plugin_s.so");
            fs::write(sandbox.join("site/text.so"), "text").unwrap();
        },
        |sandbox| {
            let files = ["first.so", "text.so", "absent.so", "second.so"];
            let files = files.map(|name| sandbox.join("site").join(name));
            let builder = Runtime::builder().broken_package("site/bad", "it raised");
            let runtime = files.iter().fold(builder, |all, file| all.packaged_plugin(file));
            let runtime = runtime.build().unwrap();
            assert_eq!(content(&runtime, "first").unwrap(), "user's");
            assert_eq!(content(&runtime, "second").unwrap(), "packaged");
            for (file, why) in [("text.so", "ELF"), ("absent.so", "No such"), ("bad", "raised")] {
                let info = report(&runtime, file);
                assert_eq!(info.source, PluginSource::Package);
                assert_eq!(info.status, PluginStatus::Refused);
                assert_mentions(&info.notes[0], &[why]);
            }
            failure(runtime.device("third"), &["site/bad", "it raised"]);
        },
    );
}

#[test]
fn within_one_source_the_later_name_is_refused_naming_both() {
    child::run(
        |sandbox, _| {
            let folder = sandbox.join(USER_FOLDER);
            c::minimal("kind", "d").text("KIND", "first").write(&folder, "d.so");
            c::minimal("scheme", "c").text("SCHEME", "first").write(&folder, "c.so");
            c::minimal("first", "b").write(&folder, "b.so");
            c::minimal("first", "a").write(&folder, "a.so");
        },
        |sandbox| {
            let runtime = Runtime::new().unwrap();
            assert_eq!(content(&runtime, "first").unwrap(), "a");
            let path = |file| sandbox.join(USER_FOLDER).join(file);
            for (file, claim) in
                [("b.so", "name first"), ("c.so", "scheme first://"), ("d.so", "kind first")]
            {
                let info = report(&runtime, file);
                assert_eq!(info.status, PluginStatus::Refused);
                assert_mentions(&info.notes[0], &["a.so", file, claim]);
                let both_named = isolated().plugin(path("a.so")).plugin(path(file));
                failure(both_named.build(), &["a.so", file, claim]);
            }
            failure(runtime.device("scheme:0"), &["c.so"]);
        },
    );
}

#[test]
fn the_working_directory_is_never_searched() {
    child::run(
        |sandbox, command| {
            let work = sandbox.join("work");
            let library = c::minimal("stray", "stray").write(&work, "libplugbay_plugin_stray.so");
            for folder in ["plugbay/plugins", ".local/share/plugbay/plugins"] {
                fs::create_dir_all(work.join(folder)).unwrap();
                fs::copy(&library, work.join(folder).join("stray.so")).unwrap();
            }
            command.env("PLUGBAY_PLUGIN_PATH", ":").env("XDG_DATA_HOME", ".").env("HOME", ".");
        },
        |_| {
            let runtime = Runtime::new().unwrap();
            assert!(runtime.plugins().iter().all(|info| info.source == PluginSource::Linked));
            // A bare name that the user gives is a file here, not one for the system to look for.
            assert_eq!(runtime.load_plugin("libplugbay_plugin_stray.so", &[]).unwrap(), "stray");
        },
    );
}

#[test]
fn only_the_stated_folders_and_file_names_count() {
    child::run(
        |sandbox, command| {
            c::minimal("found", "").write(sandbox, "data/plugbay/plugins/found.so");
            let ignored = c::minimal("ignored", "").write(sandbox.join(USER_FOLDER), "home.so");
            for file in ["bin/libother.so", "data/plugbay/plugins/old.so.bak"] {
                fs::copy(&ignored, sandbox.join(file)).unwrap();
            }
            command.env("XDG_DATA_HOME", sandbox.join("data"));
            command.env("PLUGBAY_PLUGIN_PATH", sandbox.join("misspelt"));
        },
        |_| {
            let runtime = Runtime::new().unwrap();
            let names: Vec<_> = runtime.plugins().into_iter().map(|info| info.name).collect();
            assert_eq!(names, ["", "found", "cpu", "posix"]);
            assert_mentions(&report(&runtime, "misspelt").notes[0], &["cannot list"]);
            let undiscovered = Runtime::builder().discover(false).build().unwrap().plugins();
            assert!(undiscovered.iter().all(|info| info.source == PluginSource::Linked));
        },
    );
}

#[test]
fn a_discovered_plugin_does_not_displace_a_devices_own_kernel() {
    child::run(
        |sandbox, _| {
            let build = c::fixture("negate.c").text("NAME", "negate").define("MARK", "100");
            build.write(sandbox.join(USER_FOLDER), "negate.so");
        },
        |sandbox| {
            let runtime = Runtime::new().unwrap();
            let cpu = runtime.device("cpu").unwrap();
            let negated = || floats(&cpu.call("Neg", &[&vector(&cpu, &[1.0])], &[]).unwrap());
            assert_eq!(negated(), [-1.0]);
            runtime.load_plugin(sandbox.join(USER_FOLDER).join("negate.so"), &[]).unwrap();
            assert_eq!(negated(), [99.0]);
        },
    );
}

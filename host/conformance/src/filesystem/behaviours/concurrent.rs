//! Slots that are called from several threads at once.

use std::thread;

use plugbay::Code;
use plugbay::fs::{Capabilities as Can, WriteMode};

use super::Catalog;
use super::rename::{always_whole, one_winner};
use crate::Verdict;
use crate::filesystem::compare::{ensure, same_bytes, same_names};
use crate::filesystem::samples::{MEDIUM, together};

const THREADS: usize = 8;

fn on_every_thread(work: impl Fn(usize) -> Verdict + Sync) -> Verdict {
    together(THREADS, work).map(drop)
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let joined = thread::scope(|scope| scope.spawn(work).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(super) fn add(all: &mut Catalog<'_>) {
    add_reading(all);
    add_writing(all);
    add_races(all);
}

fn add_reading(all: &mut Catalog<'_>) {
    all.reads("reads-of-one-reader", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        on_every_thread(|thread| {
            let mut rng = fs.rng([thread as u8]);
            (0..50).try_for_each(|_| {
                reader.gives(&content, rng.usize(..content.len()), rng.usize(1..30_000))
            })
        })
    });
    all.reads_with(Can::READ_RANGES, "ranges-of-one-reader", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        let part = content.len() / THREADS;
        on_every_thread(|thread| {
            (0..20).try_for_each(|_| {
                reader.gives_ranges(&content, &[(thread * part, part), (thread, 2)])
            })
        })
    });
    all.reads_with(Can::MAP, "maps-of-one-reader", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        on_every_thread(|_| {
            (0..10).try_for_each(|_| same_bytes("map", (*reader.map().ok()?).as_ref(), &content))
        })
    });
    all.reads("readers-of-one-file", |fs| {
        let (name, content) = fs.sample(MEDIUM)?;
        on_every_thread(|_| (0..5).try_for_each(|_| fs.has(&name, &content)))
    });
    all.reads("reader-changes-threads", |fs| {
        let (reader, content) = on_another_thread(|| fs.open_sample(MEDIUM))?;
        reader.gives(&content, 0, 9)?;
        on_another_thread(move || reader.gives(&content, 9, content.len()))
    });
}

fn add_writing(all: &mut Catalog<'_>) {
    all.writes("writer-changes-threads", |fs| {
        let mut writer = on_another_thread(|| fs.create("f", fs.usual_mode())).ok()?;
        writer.write("here").ok()?;
        on_another_thread(move || writer.finish(" and there")).ok()?;
        fs.has("f", "here and there")
    });
    all.writes("writers-of-different-files", |fs| {
        let files: Vec<_> =
            (0..THREADS).map(|at| (format!("f{at}"), fs.noise([at as u8], MEDIUM))).collect();
        on_every_thread(|thread| {
            let mut writer = fs.create(&files[thread].0, fs.usual_mode()).ok()?;
            files[thread].1.chunks(10_000).try_for_each(|piece| writer.write(piece).ok())?;
            writer.commit().ok()
        })?;
        fs.holds_only(&files)
    });
    all.writes_with(Can::LIST | Can::REMOVE, "listing-while-files-come-and-go", |fs| {
        let steady = fs.put_many(20)?;
        on_every_thread(|thread| {
            (0..8).try_for_each(|round| {
                if thread % 2 == 0 {
                    let name = format!("passing-{thread}-{round}");
                    return fs.put(&name, "").and_then(|()| fs.remove(name).ok());
                }
                let names = fs.list("").ok()?.into_iter().map(|entry| entry.name);
                let what = "a listing, for the files that are there throughout,";
                same_names(what, names.filter(|name| name.starts_with(b"f")), &steady)
            })
        })
    });
    all.writes_with(Can::REMOVE, "removes-of-different-files", |fs| {
        let names = fs.put_many(THREADS * 5)?;
        on_every_thread(|thread| {
            names[thread * 5..][..5].iter().try_for_each(|name| fs.remove(name).ok())
        })?;
        names.iter().try_for_each(|name| fs.lacks(name))
    });
    all.writes_with(Can::COPY, "copies-of-one-file", |fs| {
        let (name, content) = fs.sample(MEDIUM)?;
        on_every_thread(|thread| {
            fs.copy(&name, thread.to_string()).ok()?;
            fs.has(thread.to_string(), &content)
        })
    });
}

fn add_races(all: &mut Catalog<'_>) {
    all.writes_with(Can::REPLACE, "replace-is-always-whole", |fs| {
        always_whole(fs, |content| fs.store("f", WriteMode::Replace, content).ok())
    });
    all.writes_with(Can::REPLACE, "replaces-do-not-mix", |fs| {
        let contents: Vec<_> = (0..THREADS).map(|at| fs.noise([at as u8], MEDIUM + at)).collect();
        let won = together(THREADS, |at| {
            fs.store("f", WriteMode::Replace, &contents[at]).ok_or(&[Code::Aborted])
        })?;
        let left = fs.read("f")?;
        let is_whole =
            contents.iter().zip(won).any(|(content, won)| won.is_some() && *content == left);
        ensure(is_whole, "the file is what one successful writer wrote", "it is something else")?;
        fs.holds_only(&[("f", left)])
    });
    all.writes_with(Can::CREATE_NEW, "create-new-has-one-winner", |fs| {
        ["a", "b", "c", "d"].iter().try_for_each(|name| {
            let create = |at: usize| {
                fs.store(name, WriteMode::CreateNew, at.to_string()).ok_or(&[Code::AlreadyExists])
            };
            fs.has(name, one_winner("CREATE_NEW writers", &together(THREADS, create)?)?.to_string())
        })
    });
    all.writes_with(Can::MAKE_DIRECTORY, "make-directory-race", |fs| {
        on_every_thread(|thread| {
            fs.make_directory("d").ok_or(&[Code::AlreadyExists])?;
            fs.store(format!("d/{thread}"), fs.usual_mode(), "").ok()
        })?;
        fs.holds_only(&(0..THREADS).map(|thread| (format!("d/{thread}"), "")).collect::<Vec<_>>())
    });
    all.writes_with(Can::APPEND, "appends-survive-or-abort", |fs| {
        fs.put("f", "")?;
        // Single bytes, since a write may be short and another may come between its parts.
        let kept = together(THREADS, |thread| {
            let mut kept = Vec::new();
            for mark in (0..6).map(|round| [b'0' + (thread * 6 + round) as u8]) {
                kept.extend(
                    fs.store("f", WriteMode::Append, mark).ok_or(&[Code::Aborted])?.map(|()| mark),
                );
            }
            Ok(kept)
        })?
        .concat();
        ensure(!kept.is_empty(), "some append succeeds", "every one was ABORTED")?;
        same_names("reading the one-byte additions back", fs.read("f")?.chunks(1), kept)
    });
}

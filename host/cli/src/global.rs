//! The options that every subcommand takes.
//!
//! clap's own global options keep only those on one side of a subcommand, so each level has its
//! own copy of these, and they are gathered afterwards.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::iter;
use std::path::PathBuf;

use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use plugbay::{Runtime, RuntimeBuilder};

use crate::packaged;

/// A builder that accepts every kind of plugin that the command does.
pub fn new_builder() -> RuntimeBuilder {
    Runtime::builder().foreign_loader(plugbay_tensorflow::Loader)
}

/// It runs before the constructor that takes over the child of an isolated plugin.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static PREPARE_CHILD: extern "C" fn() = {
    extern "C" fn prepare() {
        plugbay::probe::set_child_builder(new_builder);
    }
    prepare
};

/// A plugin that is named on the command line.
#[derive(Clone)]
pub struct Named {
    pub path: PathBuf,
    pub is_isolated: bool,
}

impl Named {
    pub fn add_to(&self, builder: RuntimeBuilder) -> RuntimeBuilder {
        if self.is_isolated {
            builder.isolated_plugin(&self.path)
        } else {
            builder.plugin(&self.path)
        }
    }
}

#[derive(Default)]
pub struct Global {
    plugins: Vec<Named>,
    options: Vec<PluginOption>,
    /// How many times `-v` was given.
    pub verbosity: u8,
}

impl Global {
    /// Adds the options to `command` and to all its subcommands.
    pub fn add_to(command: Command) -> Command {
        let repeatable = |name| Arg::new(name).long(name).action(ArgAction::Append);
        let options = [
            (repeatable("plugin").value_name("FILE").value_parser(value_parser!(PathBuf)))
                .help("Load this plugin, ahead of any that is discovered (repeatable)"),
            (repeatable("isolated-plugin").value_name("FILE").value_parser(value_parser!(PathBuf)))
                .help("The same, in a child process, where a crash is only an error (repeatable)"),
            (repeatable("option").value_name("PLUGIN.KEY=VALUE").value_parser(OptionParser))
                .help("Set a plugin's option (repeatable)"),
            (repeatable("verbose").short('v').action(ArgAction::Count))
                .help("Log more to stderr (repeatable)"),
        ];
        command
            .args(options.map(|option| option.help_heading("Global options")))
            .mut_subcommands(Self::add_to)
    }

    /// The options of every level, in the order that they were typed.
    pub fn gather(matches: &ArgMatches) -> Self {
        let mut global = Self::default();
        for level in iter::successors(Some(matches), |level| Some(level.subcommand()?.1)) {
            let mut named = BTreeMap::new();
            for (flag, is_isolated) in [("plugin", false), ("isolated-plugin", true)] {
                let paths = level.get_many(flag).into_iter().flatten().cloned();
                let places = level.indices_of(flag).into_iter().flatten();
                named.extend(places.zip(paths.map(|path| Named { path, is_isolated })));
            }
            global.plugins.extend(named.into_values());
            global.options.extend(level.get_many("option").into_iter().flatten().cloned());
            global.verbosity = global.verbosity.saturating_add(level.get_count("verbose"));
        }
        global
    }

    /// The plugins that were named.
    pub fn plugins(&self) -> &[Named] {
        &self.plugins
    }

    /// Each option's plugin, key and value.
    pub fn options(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.options.iter().map(|option| (&*option.plugin, &*option.key, &*option.value))
    }

    /// A runtime with these plugins and options.
    pub fn builder(&self) -> RuntimeBuilder {
        let builder = self.plugins.iter().fold(packaged::builder(), |all, named| named.add_to(all));
        self.options.iter().fold(builder, |builder, PluginOption { plugin, key, value }| {
            builder.option(plugin, key, value)
        })
    }
}

#[derive(Clone)]
struct PluginOption {
    plugin: String,
    key: String,
    value: String,
}

/// Unlike clap's parsers, it does not repeat a bad value, which may hold a secret.
#[derive(Clone)]
struct OptionParser;

impl TypedValueParser for OptionParser {
    type Value = PluginOption;

    fn parse_ref(
        &self,
        command: &Command,
        _: Option<&Arg>,
        text: &OsStr,
    ) -> Result<PluginOption, clap::Error> {
        let parsed = text.to_str().and_then(|text| {
            let (name, value) = text.split_once('=')?;
            let (plugin, key) = name.split_once('.')?;
            let option =
                PluginOption { plugin: plugin.into(), key: key.into(), value: value.into() };
            (!plugin.is_empty() && !key.is_empty()).then_some(option)
        });
        let message = "--option takes PLUGIN.KEY=VALUE; `plugbay plugins` lists each plugin's keys";
        parsed.ok_or_else(|| command.clone().error(ErrorKind::InvalidValue, message))
    }
}

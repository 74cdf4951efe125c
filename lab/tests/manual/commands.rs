//! Generates the manual's list of commands from their `--help`.

use std::fmt::Write;

use clap::{Arg, Command, CommandFactory};

use crate::pages::{GENERATED, assert_current, cell};

/// Both programs, with each command's full name and usage filled in.
pub fn programs() -> [Command; 2] {
    [stoker_cli::command(), stoker_agent::arguments::Arguments::command()].map(|mut program| {
        program.build();
        program
    })
}

/// The command, and all that are below it.
fn tree(command: &Command) -> Vec<&Command> {
    let below = command.get_subcommands().filter(|below| !below.is_hide_set() && below.get_name() != "help");
    [command].into_iter().chain(below.flat_map(tree)).collect()
}

fn full_name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

/// A global option is listed only with its program.
fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_program = !full_name(command).contains(' ');
    let is_left_out =
        |argument: &Arg| argument.is_hide_set() || matches!(argument.get_id().as_str(), "help" | "version");
    command.get_arguments().filter(move |argument| !is_left_out(argument) && (is_program || !argument.is_global_set()))
}

fn row(argument: &Arg) -> String {
    let short = argument.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let help = argument.get_help().unwrap_or_else(|| panic!("{argument} has no help")).to_string();
    let with_default = help.strip_suffix(']').and_then(|help| help.split_once(" [default"));
    let mut sentences = vec![with_default.map_or(help.clone(), |(help, default)| format!("{help}. Default{default}"))];
    if argument.get_action().takes_values() {
        for value in argument.get_possible_values() {
            let help = value.get_help().map(|help| format!(": {help}")).unwrap_or_default();
            sentences.push(format!("`{}`{help}", value.get_name()));
        }
        sentences.extend(argument.get_default_values().iter().map(|value| format!("Default: `{}`", value.display())));
    }
    sentences.extend(argument.get_env().map(|variable| format!("Variable: `{}`", variable.display())));
    format!("| {} | {} |", cell(&format!("`{short}{argument}`")), cell(&sentences.join(". ")))
}

fn section(command: &Command, options_of_deploy: &[String]) -> String {
    let name = full_name(command);
    let level = if name.contains(' ') { "###" } else { "##" };
    let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
    let mut section = format!("\n{level} {name}\n\n{}.\n", about.replace("\n\n", ". ").trim_end_matches('.'));
    let mut rows: Vec<_> = arguments(command).map(row).collect();
    if name != "controller deploy" && options_of_deploy.iter().all(|row| rows.contains(row)) {
        rows.retain(|row| !options_of_deploy.contains(row));
        section += "It takes the arguments of [`deploy`](#controller-deploy).\n";
    }
    let after = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    if let Some(examples) = after.strip_prefix("Examples:") {
        writeln!(section, "\n```sh{}\n```", examples.replace("\n  ", "\n")).unwrap();
    }
    if !rows.is_empty() {
        writeln!(section, "\n| argument | meaning |\n|---|---|\n{}", rows.join("\n")).unwrap();
    }
    section
}

#[test]
fn the_manual_has_the_current_commands() {
    let programs = programs();
    let options_of_deploy: Vec<_> = arguments(programs[0].find_subcommand("deploy").unwrap()).map(row).collect();
    let mut page = format!(
        "# Commands\n\n{GENERATED}\n\n\
         `--help` and the man pages have the same text. [Output](output.md) describes the JSON and the exit statuses.\n"
    );
    for command in programs.iter().flat_map(tree) {
        // A command such as `node` is described by those below it.
        if !command.has_subcommands() || !full_name(command).contains(' ') {
            page += &section(command, &options_of_deploy);
        }
    }
    assert_current("docs/reference/commands.md", &page);
}

//! `guestscope completions` and `guestscope man`, both made from the definition of the command line.

use anyhow::Context;
use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

/// Print a script that completes guestscope's commands in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope completions bash > ~/.local/share/bash-completion/completions/guestscope
  guestscope completions fish > ~/.config/fish/completions/guestscope.fish")]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn completions(args: Completions, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "guestscope", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

/// Print the manual page, or write one for each command
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope man | man -l -
  guestscope man --dir ~/.local/share/man/man1")]
pub struct Man {
    /// Write guestscope.1, guestscope-record.1 and the others into this folder
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
}

pub fn man(args: Man, command: clap::Command) -> anyhow::Result<ExitCode> {
    let command = with_example_lines(command);
    if let Some(dir) = &args.dir {
        crate::cli::outputs::warn_of_dash("--dir", dir);
    }
    match args.dir {
        Some(dir) => fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(command, &dir))
            .with_context(|| format!("cannot write the pages into {}", dir.display()))?,
        None => clap_mangen::Man::new(command).render(&mut io::stdout())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// roff joins the lines of a paragraph, so each example is made a paragraph of its own.
fn with_example_lines(mut command: clap::Command) -> clap::Command {
    if let Some(help) = command.get_after_help().map(ToString::to_string) {
        command = command.after_help(help.lines().map(str::trim).collect::<Vec<_>>().join("\n\n"));
    }
    command.mut_subcommands(with_example_lines)
}

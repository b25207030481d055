//! `guestscope image`: builds, lists and verifies the images of manifests.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};

use crate::image::{Cache, Manifest, catalog, verify_snapshots};
use crate::{trace::GuestText, view::units::or_dash};

/// Build, list and verify reproducible guest images
#[derive(Args)]
#[command(after_help = "Example:\n  guestscope image build guest-images/hello.toml")]
pub struct Image {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Build images into the cache, write their locks, and print their hashes
    #[command(after_help = "Example:\n  guestscope image build --update tests/guests")]
    Build {
        #[arg(value_name = "MANIFEST|FOLDER", required = true)]
        manifests: Vec<PathBuf>,
        /// Update the lock file to the current inputs and package versions
        #[arg(long)]
        update: bool,
        /// Also write the image's files into this folder
        #[arg(short, long, value_name = "FOLDER")]
        output: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the built-in images and those in the cache
    #[command(after_help = "Example:\n  guestscope image list --json")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check that manifests still build their locked images; without arguments, check the cache
    #[command(after_help = "Example:\n  guestscope image verify tests/guests")]
    Verify {
        #[arg(value_name = "MANIFEST|FOLDER")]
        manifests: Vec<PathBuf>,
    },
}

/// The manifests that these files and folders stand for, each once.
pub(super) fn find_manifests(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for path in paths {
        let found = Manifest::find_all(path)?;
        ensure!(!found.is_empty(), "{} holds no manifest (*.toml)", path.display());
        all.extend(found);
    }
    let mut seen = std::collections::HashSet::new();
    all.retain(|path| seen.insert(path.clone()));
    Ok(all)
}

impl Image {
    pub fn run(self) -> Result<ExitCode> {
        let out = &mut io::stdout().lock();
        match self.action {
            Action::Build { manifests, update, output, json } => {
                let manifests = find_manifests(&manifests)?;
                ensure!(
                    output.is_none() || manifests.len() == 1,
                    "-o takes one manifest at a time"
                );
                if let Some(folder) = &output {
                    crate::cli::outputs::warn_of_dash("-o", folder);
                }
                let mut rows = Vec::new();
                for path in manifests {
                    let manifest = Manifest::load(&path)?;
                    crate::runner::validate(&manifest)?;
                    let row = catalog::build(&manifest, update, output.as_deref())?;
                    if let Err(note) = manifest.check_reproducible() {
                        crate::cli::messages::say(note);
                    }
                    if !json {
                        writeln!(out, "{}  {}", or_dash(row.sha256.as_ref()), path.display())?;
                    }
                    rows.push(row);
                }
                if json {
                    writeln!(out, "{}", serde_json::json!({ "images": rows }))?;
                }
            }
            Action::List { json: true } => {
                writeln!(out, "{}", serde_json::json!({ "images": catalog::list()? }))?
            }
            Action::List { json: false } => list(out, &catalog::list()?)?,
            Action::Verify { manifests } if manifests.is_empty() => {
                let cache = Cache::open()?;
                let (blobs, snapshots) = (cache.verify()?, verify_snapshots(&cache)?);
                let (intact, damaged) = (blobs.0 + snapshots.0, blobs.1 + snapshots.1);
                writeln!(out, "{}: {intact} intact, {damaged} damaged", cache.dir().display())?;
                ensure!(
                    damaged == 0,
                    "the damaged entries were removed, and will be rebuilt when needed"
                );
            }
            Action::Verify { manifests } => verify(out, &find_manifests(&manifests)?)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn list(out: &mut impl Write, rows: &[catalog::Listed]) -> io::Result<()> {
    let width = rows.iter().map(|row| row.name.chars().count()).fold(4, usize::max);
    writeln!(out, "{:width$}  {:16}  {:>9}  FROM", "NAME", "SHA-256", "SIZE")?;
    for row in rows {
        let hash = or_dash(row.sha256.as_ref());
        let size = or_dash(row.bytes.map(indicatif::HumanBytes));
        let from = match &row.manifest {
            Some(path) if !row.reproducible => format!("{} (not reproducible)", path.display()),
            Some(path) => path.display().to_string(),
            None => format!("built in: {}", row.description),
        };
        let (name, from) = (GuestText::from(&row.name), GuestText::from(&from));
        writeln!(out, "{name:width$}  {hash:16.16}  {size:>9}  {from}")?;
    }
    Ok(())
}

fn verify(out: &mut impl Write, manifests: &[PathBuf]) -> Result<()> {
    let mut failed = 0;
    for path in manifests {
        match Manifest::load(path).and_then(|manifest| catalog::verify(&manifest)) {
            Ok(sha256) => writeln!(out, "{sha256}  {}: ok", path.display())?,
            Err(error) => {
                crate::cli::messages::say(format_args!("{error}"));
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} images failed verification", manifests.len());
    Ok(())
}

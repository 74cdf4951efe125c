//! The part of applying a step that changes its files.

use anyhow::Context;
use stoker_model::step::Form;

use super::Applying;
use crate::files::{self, Backup, Labels};

impl Applying<'_> {
    /// Whether what is at the step's paths changes before its files are written: by a package that brings its
    /// own, or by the release of a link that they led through.
    pub(super) fn clears_the_way(&self) -> bool {
        !self.work.release.is_empty() || !self.work.install.is_empty()
    }

    pub(super) fn remember_originals(&mut self) -> anyhow::Result<()> {
        for wanted in files::wanted(&self.key, self.step, &self.ledger) {
            files::remember_original(&wanted, &mut self.ledger, &self.context.state)
                .with_context(|| format!("cannot take over {}", wanted.file.path))?;
        }
        Ok(())
    }

    pub(super) fn release_files(&mut self) -> anyhow::Result<()> {
        let mut release = self.work.release.clone();
        release.sort_by(|a, b| b.path.cmp(&a.path));
        for slot in release {
            let cannot = || format!("cannot put back {}", slot.path.display());
            self.keep(Backup::before_release(&slot, &self.ledger, &self.context.state).with_context(cannot)?)?;
            self.ledger.step(&self.key).slots.retain(|held| !held.same_place(&slot));
            if let Err(error) = files::release(&slot, &mut self.ledger, &self.context.state) {
                let failure = error.context(cannot());
                self.ledger.step(&self.key).slots.push(slot);
                return Err(failure);
            }
            self.context.log.note(format_args!("released {}", slot.input()));
        }
        Ok(())
    }

    pub(super) fn write_files(&mut self) -> anyhow::Result<()> {
        let wanted = files::wanted(&self.key, self.step, &self.ledger);
        let differing: Vec<_> = self.work.write.iter().filter_map(|at| wanted.get(*at)).collect();
        let labels = Labels::for_new_paths(differing.iter().copied())?;
        for wanted in &differing {
            let (verb, done) =
                if let Form::Absent = wanted.file.form { ("remove", "removed") } else { ("write", "wrote") };
            let cannot = || format!("cannot {verb} {}", wanted.file.path);
            self.keep(Backup::before_write(wanted, &self.ledger, &self.context.state).with_context(cannot)?)?;
            self.ledger.reload_owed |= self.work.calls_for_reload(&wanted.slot.path);
            files::write(wanted, &labels, &mut self.ledger, &self.context.state).with_context(cannot)?;
            self.context.log.note(format_args!("{done} {}", wanted.slot.input()));
        }
        if differing.iter().any(|wanted| files::has_several_links(wanted)) {
            files::verify_links(&wanted, &self.ledger)?;
        }
        self.ledger.step(&self.key).slots = wanted.into_iter().map(files::Wanted::into_slot).collect();
        Ok(())
    }

    fn keep(&mut self, backup: Option<Backup>) -> anyhow::Result<()> {
        if let Some(backup) = backup {
            backup.keep().with_context(|| format!("cannot keep {backup}"))?;
            self.context.log.note(format_args!("kept {backup}"));
        }
        Ok(())
    }
}

//! An attempt's name.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, ensure};
use stoker_proto::Attempt;

/// Names an attempt. Its text is safe in a path and in a unit's name.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct AttemptId {
    run: String,
    step: u32,
    number: u32,
}

impl TryFrom<Attempt> for AttemptId {
    type Error = anyhow::Error;

    fn try_from(Attempt { run, step, number }: Attempt) -> anyhow::Result<Self> {
        let plain = (1..=32).contains(&run.len()) && run.bytes().all(|byte| byte.is_ascii_alphanumeric());
        ensure!(plain, "{run:?} is not a run's id");
        Ok(Self { run, step, number })
    }
}

impl From<&AttemptId> for Attempt {
    fn from(id: &AttemptId) -> Self {
        Self { run: id.run.clone(), step: id.step, number: id.number }
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.run, self.step, self.number)
    }
}

impl FromStr for AttemptId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (run, rest) = text.split_once('-').context("expected RUN-STEP-NUMBER")?;
        let (step, number) = rest.split_once('-').context("expected RUN-STEP-NUMBER")?;
        Attempt { run: run.into(), step: step.parse()?, number: number.parse()? }.try_into()
    }
}

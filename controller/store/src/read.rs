//! Reads the engine's records back.

use anyhow::Context;
use prost::Message;
use sqlx::{AnyConnection, query_as, query_scalar};
use stoker_engine::authorities::AuthorityKeys;
use stoker_engine::events::Event;
use stoker_engine::logs::LogPosition;
use stoker_engine::team::Operator;
use stoker_model::names::{ADMIN, NodeName, RunId, StackName};
use stoker_scheduler::UnfinishedRun;
use stoker_scheduler::records::{AttemptKey, OpenAttempt, Revision, RunRecord, StackRecord, TaskRecord};

use super::Store;
use super::format::Stored;

pub(super) fn attempt_key(run: &str, step: i64, node: &str, number: i64) -> anyhow::Result<AttemptKey> {
    Ok(AttemptKey {
        node: node.parse()?,
        run: run.parse().map_err(anyhow::Error::msg)?,
        step: step.try_into()?,
        number: number.try_into()?,
    })
}

impl Store {
    /// All but the plans, which need a front end.
    pub async fn snapshot(&self) -> anyhow::Result<stoker_engine::Snapshot> {
        let open = self.open_attempts().await?;
        let placements: Vec<(String, String, String, Vec<u8>)> =
            query_as("SELECT stack, node, step, record FROM placements").fetch_all(&self.readers()).await?;
        let placements = placements
            .into_iter()
            .map(|(stack, node, step, record)| Ok((stack.parse()?, node.parse()?, step, self.decode(&record)?)));
        let mut runs = Vec::new();
        for record in self.unfinished_runs().await? {
            runs.push(UnfinishedRun { tasks: self.tasks(&record.id).await?, record });
        }
        let scheduler = stoker_scheduler::Snapshot {
            tokens: self.records("SELECT record FROM tokens").await?,
            nodes: self.records("SELECT record FROM nodes").await?,
            stacks: self.stacks().await?,
            members: self.by_stack_and_node("SELECT stack, node, record FROM members").await?,
            conditions: self.by_stack_and_node("SELECT stack, node, record FROM conditions").await?,
            placements: placements.collect::<anyhow::Result<_>>()?,
            plans: Vec::new(),
            runs,
            open_attempts: open.iter().map(|(key, attempt, _)| (key.clone(), attempt.clone())).collect(),
            feeds: self.records("SELECT record FROM feeds").await?,
            documents: self.records("SELECT record FROM documents").await?,
            last_sequence: query_scalar("SELECT COALESCE(MAX(sequence), 0) FROM runs")
                .fetch_one(&self.readers())
                .await?,
            salt: hex::encode(stoker_model::random::<16>()?),
            grace: Default::default(),
        };
        Ok(stoker_engine::Snapshot {
            scheduler,
            last_event: query_scalar("SELECT COALESCE(MAX(sequence), 0) FROM events")
                .fetch_one(&self.readers())
                .await?,
            logs: open.into_iter().map(|(key, _, position)| (key, position)).collect(),
            operators: self.records("SELECT record FROM operators").await?,
            webhooks: self.records("SELECT record FROM webhooks").await?,
            secrets: self.records("SELECT record FROM secret_sets").await?,
        })
    }

    async fn open_attempts(&self) -> anyhow::Result<Vec<(AttemptKey, OpenAttempt, LogPosition)>> {
        let select = "SELECT run, step, node, number, step_name, log_length, received, withheld FROM attempts
                      WHERE result IS NULL AND former = 0";
        type Row = (String, i64, String, i64, String, i64, i64, i64);
        let rows: Vec<Row> = query_as(select).fetch_all(&self.readers()).await?;
        let mut open = Vec::new();
        for (run, step, node, number, step_name, length, received, withheld) in rows {
            let is_withheld = withheld != 0;
            let attempt = OpenAttempt { step_name, has_secret_outputs: is_withheld };
            let position = LogPosition { length: length.try_into()?, received: received.try_into()?, is_withheld };
            open.push((attempt_key(&run, step, &node, number)?, attempt, position));
        }
        Ok(open)
    }

    async fn by_stack_and_node<T: Stored>(
        &self,
        select: &'static str,
    ) -> anyhow::Result<Vec<(StackName, NodeName, T)>> {
        let rows: Vec<(String, String, Vec<u8>)> = query_as(select).fetch_all(&self.readers()).await?;
        rows.into_iter()
            .map(|(stack, node, record)| Ok((stack.parse()?, node.parse()?, self.decode(&record)?)))
            .collect()
    }

    pub async fn stacks(&self) -> anyhow::Result<Vec<StackRecord>> {
        self.records("SELECT record FROM stacks").await
    }

    pub async fn admin_id(&self) -> anyhow::Result<String> {
        self.admin_id_on(&mut *self.readers().acquire().await?).await
    }

    pub(super) async fn admin_id_on(&self, database: &mut AnyConnection) -> anyhow::Result<String> {
        let record: Option<Vec<u8>> =
            query_scalar("SELECT record FROM operators WHERE name = $1").bind(ADMIN).fetch_optional(database).await?;
        Ok(record.map(|record| self.decode::<Operator>(&record)).transpose()?.map(|admin| admin.id).unwrap_or_default())
    }

    pub async fn authorities(&self) -> anyhow::Result<Option<AuthorityKeys>> {
        self.authorities_on(&mut *self.readers().acquire().await?).await
    }

    pub(super) async fn authorities_on(&self, database: &mut AnyConnection) -> anyhow::Result<Option<AuthorityKeys>> {
        let record: Option<Vec<u8>> = query_scalar("SELECT record FROM authorities").fetch_optional(database).await?;
        record.map(|record| self.decode(&record)).transpose()
    }

    pub async fn unfinished_runs(&self) -> anyhow::Result<Vec<RunRecord>> {
        self.records("SELECT record FROM runs WHERE ended_at IS NULL ORDER BY sequence").await
    }

    pub async fn run(&self, id: &RunId) -> anyhow::Result<Option<RunRecord>> {
        let record: Option<Vec<u8>> = query_scalar("SELECT record FROM runs WHERE id = $1")
            .bind(id.to_string())
            .fetch_optional(&self.readers())
            .await?;
        record.map(|record| self.decode(&record)).transpose()
    }

    /// The oldest first.
    pub async fn runs_of(&self, stack: &StackName) -> anyhow::Result<Vec<RunRecord>> {
        let readers = self.readers();
        let select = query_scalar("SELECT record FROM runs WHERE stack = $1 ORDER BY sequence").bind(&**stack);
        // One at a time, since a record of format 4 has all of its run's members.
        let decode = |row: sqlx::Result<Vec<u8>>| Ok(RunRecord { members: None, ..self.decode(&row?)? });
        futures_util::TryStreamExt::try_collect(futures_util::StreamExt::map(select.fetch(&readers), decode)).await
    }

    /// The next few, the oldest first.
    pub async fn events_after(&self, sequence: i64) -> anyhow::Result<Vec<Event>> {
        let select = query_scalar("SELECT record FROM events WHERE sequence > $1 ORDER BY sequence LIMIT 256");
        let rows: Vec<Vec<u8>> = select.bind(sequence).fetch_all(&self.readers()).await?;
        rows.iter().map(|row| self.decode(row)).collect()
    }

    /// The previous few of the audit, or of the other events, the latest first.
    pub async fn events_before(&self, sequence: i64, of_audit: bool) -> anyhow::Result<Vec<Event>> {
        let select = if of_audit {
            "SELECT record FROM events WHERE sequence < $1 AND series <> '' ORDER BY sequence DESC LIMIT 128"
        } else {
            "SELECT record FROM events WHERE sequence < $1 AND series = '' ORDER BY sequence DESC LIMIT 128"
        };
        let rows: Vec<Vec<u8>> = query_scalar(select).bind(sequence).fetch_all(&self.readers()).await?;
        rows.iter().map(|row| self.decode(row)).collect()
    }

    /// The previous few that operators have started, the latest first.
    pub async fn runs_before(&self, sequence: i64) -> anyhow::Result<Vec<RunRecord>> {
        let select = "SELECT record FROM runs WHERE sequence < $1 AND automatic = 0 ORDER BY sequence DESC LIMIT 128";
        let rows: Vec<Vec<u8>> = query_scalar(select).bind(sequence).fetch_all(&self.readers()).await?;
        rows.iter().map(|row| Ok(RunRecord { members: None, ..self.decode(row)? })).collect()
    }

    pub async fn tasks(&self, run: &RunId) -> anyhow::Result<Vec<(u32, NodeName, TaskRecord)>> {
        let rows: Vec<(i64, String, Vec<u8>)> = query_as("SELECT step, node, record FROM tasks WHERE run = $1")
            .bind(run.to_string())
            .fetch_all(&self.readers())
            .await?;
        rows.into_iter()
            .map(|(step, node, record)| Ok((step.try_into()?, node.parse()?, self.decode(&record)?)))
            .collect()
    }

    pub async fn revision(&self, stack: &StackName, number: u32) -> anyhow::Result<Revision> {
        let query = query_as("SELECT bundle, params FROM revisions WHERE stack = $1 AND number = $2")
            .bind(&**stack)
            .bind(i64::from(number));
        let (bundle, params): (Vec<u8>, Vec<u8>) = query
            .fetch_one(&self.readers())
            .await
            .with_context(|| format!("cannot read revision {number} of {stack}"))?;
        Ok(Revision {
            bundle: stoker_proto::Bundle::decode(self.seal.open(bundle)?.as_slice())?.into(),
            params: self.decode(&params)?,
        })
    }

    pub(super) async fn records<T: Stored>(&self, select: &'static str) -> anyhow::Result<Vec<T>> {
        let rows: Vec<Vec<u8>> = query_scalar(select).fetch_all(&self.readers()).await?;
        rows.iter().map(|row| self.decode(row)).collect()
    }
}

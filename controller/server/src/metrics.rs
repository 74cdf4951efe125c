//! `/metrics`, for Prometheus. No series is of one node, so their number does not grow with the fleet.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use stoker_client::shown;
use stoker_scheduler::Scheduler;
use stoker_scheduler::records::{Health, Record, RunRecord, TaskRecord};
use time::OffsetDateTime;
use tokio::sync::watch;
use tonic::Status;

use super::access;
use super::authorities::Authorities;
use super::cluster::Roster;
use super::engine::Engine;
use super::status::internal;
use super::tls::OwnCertificate;
use crate::views;

/// In seconds.
const BUCKETS: [f64; 12] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 1800.0];

/// What has been counted since the controller started.
#[derive(Clone)]
pub struct Metrics {
    runs: IntCounterVec,
    run_times: HistogramVec,
    task_times: HistogramVec,
    /// How many connected nodes have a certificate that expires at each time.
    expiries: Arc<Mutex<BTreeMap<OffsetDateTime, usize>>>,
}

/// Counts a node's certificate for as long as it is kept.
pub struct Counted(Metrics, OffsetDateTime);

impl Drop for Counted {
    fn drop(&mut self) {
        let mut expiries = self.0.expiries.lock();
        if let Some(count) = expiries.remove(&self.1).filter(|count| *count > 1) {
            expiries.insert(self.1, count - 1);
        }
    }
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let times =
            |name, help, label| HistogramVec::new(HistogramOpts::new(name, help).buckets(BUCKETS.into()), &[label]);
        Ok(Self {
            runs: IntCounterVec::new(
                Opts::new("stoker_runs_total", "Runs that have ended."),
                &["stack", "cause", "state"],
            )?,
            run_times: times("stoker_run_duration_seconds", "How long runs took.", "stack")?,
            task_times: times("stoker_task_duration_seconds", "How long the tasks took that were started.", "state")?,
            expiries: Arc::default(),
        })
    }

    pub fn count(&self, stored: &[stoker_engine::Record]) {
        let seconds = |from: i64, to: i64| to.saturating_sub(from).max(0) as f64 / 1000.0;
        for record in stored {
            let stoker_engine::Record::Scheduler(record) = record else { continue };
            match record {
                Record::Run(run @ RunRecord { ended_at: Some(ended), .. }) => {
                    let run = views::summary(run);
                    self.runs
                        .with_label_values(&[
                            &run.stack,
                            &shown::cause_word(run.cause()),
                            &shown::run_word(run.state()),
                        ])
                        .inc();
                    self.run_times.with_label_values(&[&run.stack]).observe(seconds(run.started_at, *ended));
                }
                Record::Task {
                    task: TaskRecord { state, started_at: Some(started), ended_at: Some(ended), .. },
                    ..
                } => {
                    self.task_times
                        .with_label_values(&[shown::word(views::task_state(state))])
                        .observe(seconds(*started, *ended));
                }
                _ => {}
            }
        }
    }

    pub fn count_certificate(&self, expires: OffsetDateTime) -> Counted {
        *self.expiries.lock().entry(expires).or_default() += 1;
        Counted(self.clone(), expires)
    }
}

/// A gauge's name, its help, the names of its labels, and its series.
type Gauge = (&'static str, &'static str, &'static [&'static str], Vec<(Vec<String>, i64)>);

fn of_fleet(scheduler: &Scheduler) -> Vec<Gauge> {
    let stacks = || scheduler.stacks().filter(|stack| !stack.is_gone());
    let each_stack = |value: &dyn Fn(&stoker_scheduler::Stack) -> usize| {
        stacks().map(|stack| (vec![stack.record.name.to_string()], value(stack) as i64)).collect()
    };
    let nodes = [("online", true), ("offline", false)].map(|(state, online)| {
        (
            vec![state.into()],
            scheduler.fleet().nodes().filter(|node| node.offline_since.is_none() == online).count() as i64,
        )
    });
    let members = stacks().flat_map(|stack| {
        [Health::Healthy, Health::Unhealthy, Health::Offline, Health::Drained].map(|health| {
            let count = stack.conditions.values().filter(|condition| condition.health == health).count();
            (vec![stack.record.name.to_string(), health.to_string()], count as i64)
        })
    });
    let is_paused = |stack: &stoker_scheduler::Stack| {
        usize::from(stack.is_paused() && scheduler.run(&stack.record.last_run).is_none())
    };
    vec![
        ("stoker_nodes", "Enrolled nodes.", &["state"], nodes.into()),
        ("stoker_stack_members", "A stack's members.", &["stack", "health"], members.collect()),
        (
            "stoker_stack_drifted_nodes",
            "Nodes on which a stack has drift.",
            &["stack"],
            each_stack(&|stack| stack.drift.len()),
        ),
        (
            "stoker_stack_behind_nodes",
            "Nodes that missed a stack's last run.",
            &["stack"],
            each_stack(&|stack| stack.members.behind().count()),
        ),
        ("stoker_stack_paused", "1 if nothing is done automatically for a stack.", &["stack"], each_stack(&is_paused)),
        ("stoker_runs_active", "Runs that have not ended.", &[], vec![(Vec::new(), scheduler.runs().len() as i64)]),
    ]
}

/// Answers `/metrics`.
#[derive(Clone)]
pub struct Exporter {
    pub engine: Engine,
    pub metrics: Metrics,
    pub authorities: Authorities,
    pub certificate: Arc<OwnCertificate>,
    pub roster: watch::Receiver<Roster>,
}

impl Exporter {
    fn of_controller(&self) -> [Gauge; 3] {
        let node = self.metrics.expiries.lock().keys().next().copied();
        let operator = self.engine.operators().into_iter().filter_map(|operator| operator.expires_at).min();
        let expiries = [
            ("authority", Some(self.authorities.trust().current.expires)),
            ("server", Some(self.certificate.expires())),
            ("node", node),
        ];
        let expiries = expiries
            .map(|(of, at)| (of, at.map(OffsetDateTime::unix_timestamp)))
            .into_iter()
            .chain([("operator", operator.map(|at| at / 1000))]);
        let expiries = expiries.filter_map(|(of, at)| Some((vec![of.into()], at?))).collect();
        let storing = i64::from(!*self.engine.is_stalled().borrow());
        let controllers = [("alive", true), ("silent", false)].map(|(state, alive)| {
            (
                vec![state.into()],
                self.roster.borrow().controllers.iter().filter(|listed| listed.alive == alive).count() as i64,
            )
        });
        [
            ("stoker_controllers", "Controllers that have been heard of within a day.", &["state"], controllers.into()),
            (
                "stoker_certificate_expiry_timestamp_seconds",
                "When the first certificate of a kind expires.",
                &["of"],
                expiries,
            ),
            ("stoker_database_writable", "0 while the database takes no writes.", &[], vec![(Vec::new(), storing)]),
        ]
    }

    async fn export(&self) -> Result<String, Status> {
        let gauges = self.engine.look(of_fleet).await?.into_iter().chain(self.of_controller());
        let encode = || {
            let registry = Registry::new();
            let metrics = self.metrics.clone();
            registry.register(Box::new(metrics.runs))?;
            registry.register(Box::new(metrics.run_times))?;
            registry.register(Box::new(metrics.task_times))?;
            for (name, help, labels, series) in gauges {
                let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
                series.iter().for_each(|(labels, value)| gauge.with_label_values(labels).set(*value));
                registry.register(Box::new(gauge))?;
            }
            TextEncoder::new().encode_to_string(&registry.gather())
        };
        encode().map_err(internal)
    }
}

pub async fn serve(State(exporter): State<Exporter>) -> Response {
    match exporter.export().await {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(status) => access::plain_answer(&status),
    }
}

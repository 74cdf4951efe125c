//! A stack's files.

use stoker_model::bundle as model;

use crate::source::Kind;
use crate::{Bundle, CloudOptions, Nothing, Selection, Source};

impl From<model::Bundle> for Bundle {
    fn from(model::Bundle { main, texts, sources, environments, select, cloud, memory, stage }: model::Bundle) -> Self {
        let sources = sources.into_iter().map(|(path, source)| (path, source.into())).collect();
        let select = select.map(|labels| Selection { labels });
        Self { main, texts, sources, environments, select, cloud: cloud.map(Into::into), memory, stage }
    }
}

/// A source of a kind that only a newer client knows is left out. The stack then fails to compile, and names it.
impl From<Bundle> for model::Bundle {
    fn from(Bundle { main, texts, sources, environments, select, cloud, memory, stage }: Bundle) -> Self {
        let sources = sources.into_iter().filter_map(|(path, source)| Some((path, source.kind?.into()))).collect();
        let select = select.map(|select| select.labels);
        Self { main, texts, sources, environments, select, cloud: cloud.map(Into::into), memory, stage }
    }
}

impl From<model::CloudOptions> for CloudOptions {
    fn from(options: model::CloudOptions) -> Self {
        Self {
            leaves_security_groups: options.leaves_security_groups,
            leaves_balancers: options.leaves_balancers,
            devices: options.devices.into_iter().collect(),
            balancer: options.balancer.map(|node| node.to_string()).unwrap_or_default(),
            replace_after_ms: options.replace_after.map(super::millis),
        }
    }
}

impl From<CloudOptions> for model::CloudOptions {
    fn from(options: CloudOptions) -> Self {
        Self {
            leaves_security_groups: options.leaves_security_groups,
            leaves_balancers: options.leaves_balancers,
            devices: options.devices.into_iter().collect(),
            balancer: options.balancer.parse().ok(),
            replace_after: options.replace_after_ms.map(std::time::Duration::from_millis),
        }
    }
}

impl From<model::Source> for Source {
    fn from(source: model::Source) -> Self {
        let kind = match source {
            model::Source::File(blob) => Kind::File(blob.into()),
            model::Source::Program(blob) => Kind::Program(blob.into()),
            model::Source::Link(target) => Kind::Link(target),
            model::Source::Folder => Kind::Folder(Nothing {}),
        };
        Self { kind: Some(kind) }
    }
}

impl From<Kind> for model::Source {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::File(blob) => Self::File(blob.into()),
            Kind::Program(blob) => Self::Program(blob.into()),
            Kind::Link(target) => Self::Link(target),
            Kind::Folder(_) => Self::Folder,
        }
    }
}

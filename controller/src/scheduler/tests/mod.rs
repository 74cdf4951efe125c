mod bench;
mod changes;
mod groups;
mod model;
mod random;
mod rollouts;
mod runs;
mod simulation;

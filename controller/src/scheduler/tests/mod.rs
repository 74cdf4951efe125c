mod bench;
mod groups;
mod random;
mod runs;

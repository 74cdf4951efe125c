fn main() {
    // They are embedded, and a new file must rebuild the crate.
    println!("cargo::rerun-if-changed=../modules");
}

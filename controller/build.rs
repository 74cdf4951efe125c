fn main() {
    // These are embedded, and a new file must rebuild the binary.
    println!("cargo::rerun-if-changed=migrations");
    println!("cargo::rerun-if-changed=modules");
}

fn main() {
    // The migrations are embedded, and a new file must rebuild the binary.
    println!("cargo::rerun-if-changed=migrations");
}

fn main() {
    // They are embedded, and a new file must rebuild the binary.
    println!("cargo::rerun-if-changed=modules");
    println!("cargo::rerun-if-changed=web");
}

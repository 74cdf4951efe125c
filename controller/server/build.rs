fn main() {
    // The page is embedded, and a new file must rebuild the binary.
    println!("cargo::rerun-if-changed=web");
}

use super::*;

const BY_PLUGIN: &str = r#""csi_plugin_type_selector": {"plugin_type": "lvm"}"#;
const BLOCK: &str = r#""volume_capabilities": {"block": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}}"#;

fn profile(fields: &[&str]) -> Result<Document, String> {
    Document::parse(
        format!(r#"{{"profile_matrix": {{"p": {{{}}}}}}}"#, fields.join(", ")).as_bytes(),
        Format::DiskProfiles,
    )
}

#[test]
fn data_is_the_same_however_it_is_saved_and_what_is_no_map_or_list_is_refused() {
    let digest = |text: &str| Document::parse(text.as_bytes(), Format::Data).map(|document| document.digest());
    for same in ["\u{feff}{\r\n \"b\": [\"NO\"], \"a\": 1}\r\n", "# a comment\nb: [NO]\na: 1\n"] {
        assert_eq!(digest(same), digest(r#"{"a":1,"b":["NO"]}"#));
    }
    assert_ne!(digest("a: 1").unwrap(), digest("a: 2").unwrap());
    for broken in ["", "{\"a\": ", "{broken}", "<html>Bad gateway</html>", "7", "a: 1\na: 2"] {
        assert!(digest(broken).is_err(), "{broken}");
    }
}

#[test]
fn a_profile_may_be_written_in_every_way_that_protocol_buffers_allow() {
    let other = r#""csiPluginTypeSelector": {"pluginType": "lvm", "new": 1}, "createParameters": null,
        "volumeCapabilities": {"block": {}, "mount": null, "accessMode": {"mode": 1}}"#;
    assert_eq!(profile(&[other]).unwrap().digest(), profile(&[BY_PLUGIN, BLOCK]).unwrap().digest());
    assert_eq!(Document::parse(b"{}", Format::DiskProfiles).unwrap().view(None), json!({"profile_matrix": {}}));
}

#[test]
fn a_profile_that_mesos_would_refuse_is_refused_with_the_cause() {
    let flags = format!(r#""volume_capabilities": {{"mount": {{"mount_flags": ["{}", "x"]}}}}"#, "x".repeat(4096));
    let cases: [(&[&str], &str); 10] = [
        (&[BLOCK], "it needs one of"),
        (&[BLOCK, BY_PLUGIN, r#""resource_provider_selector": {}"#], "it needs one of"),
        (&[BLOCK, r#""resource_provider_selector": {"resource_providers": [{"type": "t"}]}"#], "a `type` and a `name`"),
        (&[BLOCK, r#""csi_plugin_type_selector": {}"#], "needs a `plugin_type`"),
        (&[BY_PLUGIN], "it needs `volume_capabilities`"),
        (&[BY_PLUGIN, r#""volume_capabilities": {"block": {}}"#], "`access_mode.mode` must be"),
        (&[BY_PLUGIN, &BLOCK.replace("SINGLE_NODE_WRITER", "UNKNOWN")], "`access_mode.mode` must be"),
        (&[BY_PLUGIN, &BLOCK.replace(r#""block""#, r#""mount": {}, "block""#)], "both `block` and `mount`"),
        (&[BY_PLUGIN, &flags], "over 4 KiB"),
        (&[BY_PLUGIN, BLOCK, r#""create_parameters": {"stripes": 3}"#], "expected a string"),
    ];
    for (fields, cause) in cases {
        let refusal = profile(fields).unwrap_err();
        assert!(refusal.starts_with("the profile \"p\": ") && refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_node_sees_the_profiles_that_select_its_labels() {
    let by_provider = r#""resource_provider_selector": {"resource_providers": [{"type": "t", "name": "a"}, {"type": "u", "name": "b"}]}"#;
    let sees = |selector, labels: &[(&str, &str)]| {
        let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        profile(&[selector, BLOCK]).unwrap().profiles(Some(&labels)).count() == 1
    };
    assert!(
        sees(BY_PLUGIN, &[("csi_plugin_type", "lvm")])
            && !sees(BY_PLUGIN, &[("csi_plugin_type", "nfs")])
            && !sees(BY_PLUGIN, &[])
    );
    let provider =
        |kind, name| sees(by_provider, &[("resource_provider_type", kind), ("resource_provider_name", name)]);
    assert!(provider("u", "b") && !provider("t", "b"));
}

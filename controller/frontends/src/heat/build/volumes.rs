//! Volumes. Stoker attaches none, so a script that formats one would meet whatever disk the node has at that path.

use stoker_model::problem::Problem;

use super::{Builder, Definition, Stop};
use crate::heat::python;
use crate::heat::value::Value;

impl Builder<'_> {
    /// `server` and `device` name the properties that hold those.
    pub(super) fn attach_volume(&mut self, definition: &Definition, server: &str, device: &str) -> Result<(), Stop> {
        if self.program.cloud.is_none() {
            return Ok(());
        }
        let properties = &definition.properties;
        Ok(self.require_device(definition, &python::text(&properties.raw(server)), &properties.text(device, "")?)?)
    }

    /// The disks of a server's `block_device_mapping`, apart from the one that it boots from.
    pub(super) fn map_block_devices(&mut self, definition: &Definition) -> Result<(), Stop> {
        if self.program.cloud.is_none() {
            return Ok(());
        }
        let properties = &definition.properties;
        for mapping in [properties.each("block_device_mapping")?, properties.each("block_device_mapping_v2")?].concat()
        {
            let device = mapping.text("device_name", "")?;
            let is_first = ["vda", "sda", "xvda", "hda"].contains(&device.trim_start_matches("/dev/"));
            let index = mapping.raw("boot_index");
            // Heat's default for `boot_index` is 0.
            let boots = if index.is_null() {
                device.is_empty()
                    && !["swap_size", "ephemeral_size"].map(|key| mapping.raw(key)).iter().any(Value::is_true)
            } else {
                python::integer(&index) == Some(0)
            };
            if !is_first && !boots {
                self.require_device(definition, &self.id(&definition.path), &device)?;
            }
        }
        Ok(())
    }

    /// Without a name, the device is the server's next from `/dev/vdb` on, as with Nova.
    fn require_device(&mut self, definition: &Definition, server: &str, name: &str) -> Result<(), Problem> {
        let device = match name.trim_start_matches("/dev/") {
            "" => {
                let earlier = self.unnamed_volumes.entry(server.into()).or_default();
                *earlier = (*earlier + 1).min(25);
                format!("/dev/vd{}", char::from(b'a' + *earlier))
            }
            name => format!("/dev/{name}"),
        };
        if self.program.cloud.iter().any(|options| options.devices.contains(&device)) {
            return Ok(());
        }
        Err(definition.at.problem(format!(
            "{} attaches a volume as {device}, and Stoker attaches none. A script may format whatever disk the node has there; \
             pass `--device {device}` if that disk is meant for it",
            definition.name
        )))
    }
}

//! A file's RoPE scaling, and the angles that follow from it.

use super::Shape;
use super::features::Rope;
use super::gguf::Value;
use super::settings::Settings;
use crate::Result;

const BETAS: [&str; 2] = ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    None,
    Linear,
    Yarn,
    LongRope,
}

pub struct Scaling {
    pub method: Method,
    /// The elements of a head that are turned.
    pub dimensions: usize,
    /// The reciprocal of the file's factor, whatever the method.
    pub stated_scale: f32,
    pub original_context: u32,
    attention_factor: f32,
    /// YaRN's ramp runs between the pairs that turn this often in the original context.
    betas: [f32; 2],
    log_multiplier: Option<f32>,
}

impl Scaling {
    pub fn read(settings: &Settings, shape: &Shape) -> Result<Self> {
        let method = match settings.optional("rope.scaling.type", Value::text)?.unwrap_or("linear") {
            "none" => Method::None,
            "linear" => Method::Linear,
            "yarn" => Method::Yarn,
            "longrope" => Method::LongRope,
            _ => return Err(settings.refusal("rope.scaling.type")),
        };
        settings.ignore("rope.scaling.finetuned");
        let [factor, older] =
            ["rope.scaling.factor", "rope.scale_linear"].map(|key| settings.optional(key, Value::float));
        let original = settings.optional("rope.scaling.original_context_length", Value::count)?;
        Ok(Self {
            method,
            dimensions: settings
                .optional("rope.dimension_count", Value::count)?
                .map_or(shape.head_size, |n| n as usize),
            stated_scale: factor?.or(older?).filter(|&factor| factor != 0.0).map_or(1.0, f32::recip),
            original_context: original.filter(|&length| length != 0).unwrap_or(shape.context as u32),
            attention_factor: settings.optional("rope.scaling.attn_factor", Value::float)?.unwrap_or(1.0),
            betas: [32.0, 1.0],
            log_multiplier: None,
        })
    }

    /// Takes in the settings of YaRN that llama.cpp reads for only some architectures.
    pub fn read_yarn(&mut self, settings: &Settings) -> Result<()> {
        for (beta, key) in self.betas.iter_mut().zip(BETAS) {
            *beta = settings.optional(key, Value::float)?.unwrap_or(*beta);
        }
        self.log_multiplier = settings.nonzero("rope.scaling.yarn_log_multiplier")?;
        Ok(())
    }

    /// Refuses a file that states other values than those which llama.cpp uses for it.
    pub fn check_yarn(&self, settings: &Settings) -> Result<()> {
        BETAS.into_iter().zip(self.betas).try_for_each(|(key, beta)| settings.fixed(key, Value::float, beta))
    }

    /// The scale of the layers that see the whole context.
    pub fn scale(&self) -> f32 {
        if self.method == Method::None { 1.0 } else { self.stated_scale }
    }

    /// The angles of layers with this base and scale.
    pub fn rope(&self, base: f32, scale: f32) -> Rope {
        if self.method != Method::Yarn {
            return Rope { base, scale, ramp: None, magnitude: self.attention_factor };
        }
        let dimensions = self.dimensions as f64;
        let [fast, slow] = self.betas.map(|turns| {
            let wavelength = f64::from(self.original_context) / f64::from(turns);
            dimensions / 2.0 * libm::log(wavelength / std::f64::consts::TAU) / libm::log(base.into())
        });
        let ramp = [fast.floor().max(0.0) as f32, slow.ceil().min(dimensions - 1.0) as f32];

        // The model's own growth is divided out once for all layers, and each layer then applies that of its scale.
        let growth = |scale: f32, multiplier: f32| 1.0 - 0.1 * f64::from(multiplier) * libm::log(scale.into());
        let stretched = |multiplier: f32| growth(self.scale().min(1.0), multiplier);
        let wanted = stretched(1.0) / self.log_multiplier.map_or(1.0, stretched);
        let magnitude = f64::from(self.attention_factor) * wanted * growth(scale, 1.0) / growth(self.scale(), 1.0);
        Rope { base, scale, ramp: Some(ramp), magnitude: magnitude as f32 }
    }
}

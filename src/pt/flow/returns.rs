//! The processor's stack of return addresses, by which it compresses a `ret` to one bit.

const DEPTH: usize = 64;

/// The newest 64 calls that have not returned.
#[derive(Debug, Clone)]
pub struct Returns {
    ips: [u64; DEPTH],
    top: usize,
    /// Can exceed `DEPTH` until the next pop, since a push has to be quick.
    len: usize,
}

impl Default for Returns {
    fn default() -> Self {
        Self { ips: [0; DEPTH], top: 0, len: 0 }
    }
}

impl Returns {
    #[inline(always)]
    pub fn push(&mut self, ip: u64) {
        self.top = self.top.wrapping_add(1);
        self.ips[self.top % DEPTH] = ip;
        self.len += 1;
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<u64> {
        let ip = (self.len > 0).then_some(self.ips[self.top % DEPTH]);
        self.drop_if(true);
        ip
    }

    /// Pops without a branch.
    #[inline(always)]
    pub fn drop_if(&mut self, returned: bool) {
        self.top = self.top.wrapping_sub(returned.into());
        self.len = DEPTH.min(self.len).saturating_sub(returned.into());
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_64_calls_are_kept() {
        let mut returns = Returns::default();
        for ip in 1..=200 {
            returns.push(ip);
        }
        assert_eq!(returns.pop(), Some(200));
        returns.push(999);
        let popped: Vec<_> = std::iter::from_fn(|| returns.pop()).collect();
        assert_eq!(popped, [999].into_iter().chain((137..200).rev()).collect::<Vec<_>>());
    }
}

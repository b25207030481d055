//! The port bus: it owns the devices, and takes each access to the one whose port it is.

use super::cmos::Cmos;
use super::fw_cfg::FwCfg;
use super::gate::DeviceGate;
use super::handover::Handover;
use super::journal::{Access, Journal};
use super::mailbox;
use super::pci::{PciBus, PciDevice};
use super::serial::Uart;
use super::streams::{Stream, Streams};
use super::vga::Vga;
use super::virtio::{Block, Fs, VirtioDevice, VirtioPci};
use super::wiring::Wiring;
use crate::image::Share;
use crate::util::lock;
use crate::vmm::config::VmConfig;
use crate::vmm::error::VmError;
use crate::vmm::exit::{Exit, Halt};
use crate::vmm::memory::Memory;
use crate::vmm::{acpi, layout::*, share};
use crate::x86::CpuState;
use kvm_ioctls::VmFd;
use std::sync::{Arc, Mutex};
use time::UtcDateTime;

const COM1_LAST: u16 = PORT_COM1 + 7;
const KEYBOARD_PULSE_RESET: u8 = 0xfe;
const RESET_CPU: u8 = 4;
/// The enable bit, above the sleep type.
const ACPI_POWER_OFF: u8 = 1 << 5 | acpi::SLEEP_TYPE_OFF << 2;

pub struct Bus {
    vm: Arc<VmFd>,
    memory: Arc<Memory>,
    /// It is only kept here, for as long as any vCPU can run.
    pub side_memory: std::sync::OnceLock<Arc<Memory>>,
    uart: Mutex<Uart>,
    vga: Mutex<Vga>,
    cmos: Mutex<Cmos>,
    fw_cfg: Mutex<FwCfg>,
    /// Only a machine with a virtio device has PCI.
    pci: Option<Mutex<PciBus>>,
    wiring: Mutex<Wiring>,
    pub device_gate: Arc<DeviceGate>,
    mailbox: bool,
    program_input: bool,
    pub streams: Streams,
    pub handover: Handover,
    pub journal: Journal,
}

/// In the order of their slots, which is the order in which Linux names disks.
fn virtio_devices(config: &VmConfig) -> Result<Vec<Box<dyn VirtioDevice>>, VmError> {
    let mut devices: Vec<Box<dyn VirtioDevice>> = Vec::new();
    for (index, disk) in config.disks.iter().enumerate() {
        devices.push(Box::new(Block::new(disk.open()?, index)));
    }
    for (index, files) in
        share::connect(&config.shares, config.share_port.as_deref())?.into_iter().enumerate()
    {
        devices.push(Box::new(Fs::new(Share::tag(index), files)));
    }
    if devices.len() > PCI_DEVICES {
        return Err(VmError::TooManyDevices(devices.len()));
    }
    Ok(devices)
}

impl Bus {
    pub fn new(vm: Arc<VmFd>, memory: Arc<Memory>, config: &VmConfig) -> Result<Self, VmError> {
        let device_gate = Arc::new(DeviceGate::default());
        let mut devices: Vec<Box<dyn PciDevice>> = Vec::new();
        for device in virtio_devices(config)? {
            let started = VirtioPci::start(device, memory.clone(), device_gate.clone());
            devices.push(Box::new(started.map_err(VmError::DeviceThread)?));
        }
        Ok(Self {
            uart: Mutex::new(Uart::new(vm.clone())),
            vm,
            memory,
            side_memory: Default::default(),
            vga: Mutex::default(),
            cmos: Mutex::new(Cmos::new(config.memory)),
            fw_cfg: Mutex::new(FwCfg::new(config)),
            pci: (!devices.is_empty()).then(|| Mutex::new(PciBus::new(devices))),
            wiring: Mutex::default(),
            device_gate,
            mailbox: config.mailbox,
            program_input: config.program_input,
            streams: Streams::default(),
            handover: Handover::default(),
            journal: Journal::default(),
        })
    }

    pub fn pci_devices(&self) -> usize {
        self.pci.as_ref().map_or(0, |pci| lock(pci).functions().len())
    }

    /// To be called once the machine has its interrupt controllers.
    pub fn connect_interrupts(&self) -> Result<(), VmError> {
        match &self.pci {
            Some(pci) => lock(&self.wiring).connect(&self.vm, &lock(pci)),
            None => Ok(()),
        }
    }

    /// To be called once the guest has ended: what it left on its VGA screen goes to the console.
    pub fn print_screen(&self) {
        if let Some(text) = lock(&self.vga).screen(&self.memory) {
            self.streams
                .push_output(Stream::Console, format!("\n[VGA text screen]\n{text}\n").as_bytes());
        }
    }

    /// Offers the guest input: to its program if it runs one, else to its console.
    /// Returns how much was taken.
    pub fn offer_input(&self, bytes: &[u8]) -> usize {
        let taken = self.streams.push_input(bytes);
        self.feed_console();
        taken
    }

    /// Moves waiting input into the UART, as far as the guest is ready for it.
    pub fn feed_console(&self) {
        if !self.program_input {
            lock(&self.uart).feed(&self.streams);
        }
    }

    /// Repeats the accesses of a journal.
    pub fn replay(&self, accesses: &[Access]) {
        for access in accesses {
            match access {
                Access::PortRead { port, length } => {
                    self.port_read(*port, &mut vec![0; (*length).into()])
                }
                Access::PortWrite { port, data } => self.port_write(*port, data),
                Access::MemoryWrite { address, data } => self.memory_write(*address, data),
            };
        }
    }

    pub fn port_write(&self, port: u16, data: &[u8]) -> Exit {
        self.journal.note(|| Access::PortWrite { port, data: data.into() });
        let byte = data.first().copied().unwrap_or(0);
        let mut exit = Exit::Device;
        match port {
            PORT_COM1..=COM1_LAST => exit = lock(&self.uart).write((port - PORT_COM1) as u8, byte),
            PORT_DEBUG_CONSOLE => exit = Exit::Console { byte, polled: true },
            PORT_KEYBOARD_COMMAND if byte == KEYBOARD_PULSE_RESET => {
                exit = Exit::Halt(Halt::Reboot)
            }
            PORT_RESET_CONTROL if byte & RESET_CPU != 0 => exit = Exit::Halt(Halt::Reboot),
            PORT_ACPI_SLEEP if byte == ACPI_POWER_OFF => exit = Exit::Halt(Halt::PowerOff),
            _ if PORT_DEBUG_EXIT.contains(&port) => exit = Exit::Halt(Halt::Status(byte)),
            PORT_VGA_INDEX | PORT_VGA_DATA => lock(&self.vga).write(port, data),
            PORT_CMOS_INDEX | PORT_CMOS_DATA => lock(&self.cmos).write(port, byte),
            PORT_FW_CFG_SELECT => lock(&self.fw_cfg).select(data),
            _ => exit = self.write_pci(port, data),
        }
        if let Exit::Console { byte, .. } = exit {
            self.streams.push_output(Stream::Console, &[byte]);
        }
        exit
    }

    /// A port with no device reads as all ones.
    pub fn port_read(&self, port: u16, data: &mut [u8]) -> Exit {
        self.journal.note(|| Access::PortRead { port, length: data.len() as u16 });
        data.fill(0xff);
        match port {
            PORT_COM1..=COM1_LAST => {
                data.fill_with(|| lock(&self.uart).read((port - PORT_COM1) as u8));
                if port == PORT_COM1 {
                    self.feed_console();
                }
            }
            // Guests read this port back to see whether it is there.
            PORT_DEBUG_CONSOLE => data.fill(PORT_DEBUG_CONSOLE as u8),
            // Never busy, so that a reset through the keyboard controller is not delayed.
            PORT_KEYBOARD_COMMAND | PORT_ACPI_SLEEP => data.fill(0),
            PORT_VGA_INDEX | PORT_VGA_DATA | PORT_VGA_STATUS => {
                data.fill(lock(&self.vga).read(port))
            }
            PORT_CMOS_DATA => data.fill(lock(&self.cmos).read(UtcDateTime::now())),
            PORT_FW_CFG_DATA => data.fill_with(|| lock(&self.fw_cfg).read()),
            _ => {
                if let Some(pci) = self.pci_at(port) {
                    lock(pci).read(port, data);
                }
            }
        }
        Exit::Device
    }

    /// An address with neither RAM nor a device reads as all ones.
    pub fn memory_read(&self, address: u64, data: &mut [u8]) -> Exit {
        data.fill(0xff);
        let Some(pci) = self.pci.as_ref().map(lock) else { return Exit::Device };
        if let Some((offset, interrupts)) = pci.table_at(address) {
            lock(interrupts).read_table(offset, data);
        }
        Exit::Device
    }

    pub fn memory_write(&self, address: u64, data: &[u8]) -> Exit {
        self.journal.note(|| Access::MemoryWrite { address, data: data.into() });
        let Some(pci) = self.pci.as_ref().map(lock) else { return Exit::Device };
        if let Some((offset, interrupts)) = pci.table_at(address) {
            lock(interrupts).write_table(offset, data);
            lock(&self.wiring).update(&self.vm, &pci);
            lock(interrupts).deliver();
        }
        Exit::Device
    }

    pub fn mailbox_call(&self, cpu: &CpuState) -> (u32, Exit) {
        match self.mailbox {
            true => mailbox::call(cpu, &self.memory, &self.streams, &self.handover),
            false => (u32::MAX, Exit::Device),
        }
    }

    /// The ports below PCI's own are those of the ISA bus, and of our probes.
    fn pci_at(&self, port: u16) -> Option<&Mutex<PciBus>> {
        self.pci.as_ref().filter(|_| port >= PORT_PCI_ADDRESS)
    }

    fn write_pci(&self, port: u16, data: &[u8]) -> Exit {
        let Some(pci) = self.pci_at(port) else { return Exit::UnclaimedOut { port } };
        let pci = &mut *lock(pci);
        pci.write(port, data);
        if port != PORT_PCI_ADDRESS {
            lock(&self.wiring).update(&self.vm, pci);
        }
        Exit::Device
    }
}

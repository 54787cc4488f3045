# frozen_string_literal: true

require "socket"
require "tempfile"
require "zlib"

# Calls that wait in a worker, and child processes.
class Stress
  errands fsync: 200, compress: 3, resolve: 10, lock_file: 10, run_command: 1, fork_child: 1

  # In memory, an fsync is brief enough to race the loop's going to sleep.
  setup { @file = Tempfile.new("stress", File.writable?("/dev/shm") ? "/dev/shm" : nil) }

  private

  def fsync = check(@file.fsync.zero?, "fsync failed")
  def resolve = check(Addrinfo.ip("localhost").ip?, "no address")

  def compress
    text = @random.bytes(10) * 20_000
    check Zlib.inflate(Zlib.deflate(text)) == text, "zlib went wrong"
  end

  # As in a thread, an interrupt in open or close itself would leak the descriptor.
  def lock_file
    shielded { File.open(@file.path) { |file| at_waits { hold_file(file) } } }
  end

  def hold_file(file)
    file.flock(File::LOCK_EX)
    @file_holder = file
    nap
    check @file_holder.equal?(file), "two fibers hold one file lock"
  end

  def run_command = shielded { reap(spawn("true", pgroup: true), pick([1, -1])) }
  def fork_child = @random.rand(5).zero? && shielded { reap(fork { exit!(Fiber.scheduler.nil?) }, 1) }

  # With a `sign` of -1, this waits for the child's group. A cancelled wait must leave the status.
  def reap(pid, sign)
    status = nil
    at_waits { status = Process.wait2(pid * sign, pick([0, Process::WUNTRACED])).last }
  ensure
    check (status || Process.wait2(pid).last).success?, "a child failed"
  end
end

# frozen_string_literal: true

require "tempfile"

# Runs a block in a child process, and fails if that stops making progress. The two share
# only memory: a timer, a thread or a pipe could wake the loop, and so hide a lost wake-up.
class Watchdog
  def initialize(limit)
    @limit = limit
    Warning[:experimental] = false
    @pulse = Tempfile.create { |file| file.truncate(8) && IO::Buffer.map(file) }
  end

  def beat = @pulse.set_value(:u64, 0, Process.clock_gettime(Process::CLOCK_MONOTONIC, :microsecond))

  # The block is called in the child, to describe a stall.
  def on_stall(&) = trap(:USR2, &)

  def watch
    child = Process.detach(fork { yield self })
    await(child)
    abort "stress: failed, #{child.value}" unless child.value.success?
  ensure
    Process.kill(:KILL, child.pid) if child&.alive?
  end

  private

  def await(child)
    last = nil
    silence = 0
    until child.join(1)
      silence = last == (last = @pulse.get_value(:u64, 0)) ? silence + 1 : 0
      next if silence < @limit

      warn "stress: no operation ended in #{silence} s: a wake-up was lost, or the thread is stuck"
      Process.kill(:USR2, child.pid)
      child.join(5)
      exit false
    end
  end
end

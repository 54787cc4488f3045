# frozen_string_literal: true

# Linux likes to run a woken thread on its waker's core, where the two take turns and never race.
module Cores
  class << self
    # Gives the main thread one core, and the threads that exist so far the others, where that can be done.
    def apart
      all = allowed
      own = all & -all
      return yield if own == all || !taskset("-a", all - own)

      taskset(own)
      yield
      taskset("-a", all)
    end

    private

    def allowed = File.exist?("/proc/self/status") ? File.read("/proc/self/status")[/^Cpus_allowed:\s*(.*)/, 1].to_s.delete(",").hex : 0
    def taskset(*options, mask) = system("taskset", *options, "-p", mask.to_s(16), Process.pid.to_s, %i[out err] => File::NULL)
  end
end

# frozen_string_literal: true

# Usage: ruby stress.rb [OPERATIONS [SEED]]
# Mixes every kind of wait and cancellation at random, and checks that nothing
# is lost, doubled or left behind. The seed fixes the choices, not the timing.
require "monitor"
require "socket"
require "tempfile"
require "timeout"
require "zlib"

class Stress
  class Cancelled < StandardError; end

  WORKERS = 40
  BATCH = 20_000
  COMMON = %i[nap push pop lock signal await send_bytes receive_bytes watch close_a_pipe read_a_doomed_pipe
              nest enumerate defer ask_thread cancel].freeze
  RARE = %i[compress resolve lock_file run_command collect_garbage signal_self fork_child].freeze

  def initialize(seed)
    @random = Random.new(seed)
    @count = Hash.new(0)
    @queue = Thread::SizedQueue.new(4)
    @mutex = Thread::Mutex.new
    @monitor = Monitor.new
    @condition = @monitor.new_cond
    @streams = [IO.pipe, UNIXSocket.pair]
    @doomed = IO.pipe
    @file = Tempfile.new
    @requests = Thread::Queue.new
    @thread = Thread.new { loop { @requests.pop << :answer } }
    trap(:USR1) { @signalled = true }
  end

  def run_batch(scheduler)
    @left = BATCH
    @workers = []
    WORKERS.times { @workers << Fiber.schedule { work } }
    scheduler.run
    check_books(scheduler.stats)
  end

  private

  def check(condition, message) = condition || abort("stress: #{message} #{@count}")
  def pick(list) = list.sample(random: @random)
  def moment = @random.rand(0.0004)
  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  def check_books(stats)
    @count[:received] += @queue.pop until @queue.empty?
    @streams.each do |reader, _|
      @count[:read] += reader.read_nonblock(65_536).size while reader.wait_readable(0)
    end
    check @count[:begun] == @count[:ended], "a wait did not end exactly once"
    check @count[:sent] == @count[:received], "items were lost or doubled"
    check @count[:written] == @count[:read], "bytes were lost or doubled"
    check !@mutex.locked? && !@monitor.mon_locked? && @queue.num_waiting.zero?, "a lock or queue is still in use"
    check stats.values_at(:live_fibers, :ready_fibers, :timers, :watches, :running_offloads, :failed_fibers).all?(&:zero?), "left over: #{stats}"
  end

  # Interrupts come only at waits, so that the books can be kept exactly.
  def work
    Thread.handle_interrupt(Object => :on_blocking) { step while (@left -= 1) >= 0 }
  rescue Cancelled, Timeout::ExitException
    retry
  end

  def step(operation = pick(@random.rand(500).zero? ? RARE : COMMON))
    @count[:begun] += 1
    Timeout.timeout(0.00005 + (moment * (RARE.include?(operation) ? 20 : 1)), pick([nil, Cancelled])) { send(operation) }
  rescue Timeout::Error, Timeout::ExitException, Cancelled # the second was deferred past its block
    @count[:cancelled] += 1
  ensure
    @count[:ended] += 1
  end

  def nap
    due = now + (time = pick([0, moment]))
    sleep time
    check now >= due - 1e-6, "a sleep ended early"
  end

  def push
    item = @random.rand(1..1_000_000)
    @queue.push(item, timeout: pick([nil, moment])) && (@count[:sent] += item)
  end

  def pop
    item = @queue.pop(timeout: pick([nil, moment]))
    @count[:received] += item if item
  end

  def lock
    @mutex.synchronize do
      check (@count[:inside] += 1) == 1, "two fibers hold one lock"
      nap
    ensure
      @count[:inside] -= 1
    end
  end

  def signal = @monitor.synchronize { @condition.send(pick(%i[signal broadcast])) && nap }

  def await
    @monitor.synchronize do
      @condition.wait(pick([nil, moment]))
    ensure
      check @monitor.mon_owned?, "a wait came back without its lock"
    end
  end

  def send_bytes
    size = pick(@streams).last.syswrite("x" * @random.rand(1..pick([10, 9000])))
    @count[:written] += size
  end

  def receive_bytes
    size = pick(@streams).first.readpartial(@random.rand(1..5000)).size
    @count[:read] += size
  end

  def watch = pick([true, false]) ? IO.select(@streams.map(&:first), nil, nil, moment) : pick(@streams).first.wait_readable

  def close_a_pipe
    old = @doomed
    @doomed = IO.pipe
    Thread.handle_interrupt(Object => :never) { old.each(&:close) }
  end

  def read_a_doomed_pipe
    check @doomed.first.read(1).nil?, "read a byte that nobody wrote"
  rescue IOError
    nil
  end

  def nest
    child = Fiber.schedule { step(pick(COMMON - [:nest])) }
    pick([true, false]) ? child.kill : child.join
  end

  def enumerate = check(Enumerator.new { |out| nap && (out << :value) }.next == :value, "an enumerator lost its value")
  def defer = Thread.handle_interrupt(Object => :never) { nap }
  def ask_thread = check(Thread::Queue.new.tap { |answer| @requests << answer }.pop == :answer, "a thread's answer was lost")

  def cancel
    target = pick(@workers)
    target.raise(Cancelled) if target&.alive?
  end

  def compress = check(Zlib.inflate(Zlib.deflate("x" * 100_000)).size == 100_000, "zlib went wrong")
  def resolve = check(Addrinfo.ip("localhost").ip?, "no address")
  def collect_garbage = @random.rand(20).zero? && GC.respond_to?(:compact) ? GC.compact : GC.start(full_mark: false)
  def signal_self = Process.kill(:USR1, Process.pid)
  def run_command = reap(spawn("true"))
  def fork_child = @random.rand(5).zero? && reap(fork { exit!(Fiber.scheduler.nil?) })

  # As in a thread, an interrupt in open or close itself would leak the descriptor.
  def lock_file
    Thread.handle_interrupt(Object => :never) do
      File.open(@file.path) { |file| Thread.handle_interrupt(Object => :on_blocking) { file.flock(File::LOCK_EX) && nap } }
    end
  end

  def reap(pid)
    status = Process.wait2(pid, pick([0, Process::WUNTRACED])).last
  ensure
    status ||= Thread.handle_interrupt(Object => :never) { Process.wait2(pid).last }
    check status.success?, "a child failed"
  end
end

def footprint
  GC.start
  [Dir.children("/dev/fd").size, `ps -o rss= -p #{Process.pid}`.to_i]
end

batches = (Integer(ARGV.fetch(0, 100_000)) / Stress::BATCH).clamp(2..)
seed = Integer(ARGV.fetch(1) { Random.new_seed % 1_000_000 })
$stdout.sync = true
puts "seed #{seed}"
stress = Stress.new(seed)
scheduler = Fiber.set_scheduler(:builtin)
samples = Array.new(batches) do |batch|
  stress.run_batch(scheduler)
  footprint.tap do |descriptors, memory|
    puts "#{(batch + 1) * Stress::BATCH} operations, #{descriptors} descriptors, #{memory} KiB" if ((batch + 1) % (batches / 10).clamp(1..)).zero?
  end
end
abort "stress: descriptors leak" if samples.last.first > samples.first.first
# The heap takes some batches to settle, and a sanitizer holds on to freed memory.
abort "stress: memory grows" if batches >= 100 && samples.last.last > samples[batches / 2].last * 1.15
puts "ok"

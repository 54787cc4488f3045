# frozen_string_literal: true

require "timeout"
require_relative "cores"

# A batch has two parts. In the storm, many fibers run operations under short
# Timeouts and cancel each other. That would hide a lost wake-up, so in the calm a
# few operations at a time run to their end with nothing else to wake the loop.
#
# A fiber may be preempted wherever a thread may. So shared state changes by single
# calls of core methods, and interrupts come only at waits unless an operation allows more.
class Stress
  class Cancelled < StandardError; end
  class Planned < StandardError; end

  Operation = Struct.new(:name, :file, :weight, :kind)

  WORKERS = 40
  CREW = 16 # enough for three errands with three partners each, and the bystanders
  SETTLING = 0.65
  INTERRUPTS = [Cancelled, Timeout::Error, Timeout::ExitException].freeze # the last was deferred past its block
  @operations = []
  @hooks = { setup: [], audit: [] }

  class << self
    attr_reader :hooks

    # An errand ends by itself; so does an outing, which starts fibers. A contest may need its
    # Timeout, and an attack interrupts a worker. Each is a method, given with its share of the mix.
    %i[errand outing contest attack].each do |kind|
      define_method(:"#{kind}s") do |**weights|
        file = File.basename(caller_locations(1, 1).first.path, ".rb")
        weights.each { |name, weight| @operations << Operation.new(name.to_s, file, weight, kind) }
      end
    end

    def setup(&block) = hooks[:setup] << block
    def audit(&block) = hooks[:audit] << block

    def mix(words)
      unwanted, wanted = words.partition { _1.start_with?("-") }.map { |list| list.flat_map { named(_1.delete_prefix("-")) } }
      ((wanted.empty? ? @operations : wanted) - unwanted).tap { abort "stress: MIX leaves nothing to run" if _1.empty? }
    end

    private

    def named(word)
      found = @operations.select { [_1.name, _1.file].include?(word) }
      return found unless found.empty?

      abort "stress: MIX has #{word}, which is none of:\n#{@operations.group_by(&:file).map { |file, all| "#{file}: #{all.map(&:name).join(" ")}\n" }.join}"
    end
  end

  def initialize(scheduler, watchdog, mix, seed)
    @scheduler = scheduler
    @watchdog = watchdog
    @random = Random.new(seed)
    @mix = mix.flat_map { [_1] * _1.weight }
    @errands = @mix.select { %i[errand outing].include?(_1.kind) }
    @harmless = @mix.reject { _1.kind == :attack || _1.name == "nest" }
    @books = %i[begun ended sent received written read].to_h { [_1, []] }
    @helpers = []
    @staffing = Thread::Mutex.new
    self.class.hooks[:setup].each { instance_eval(&_1) }
    # A member's error, or a raise from outside, may meet another on its way out of a group.
    scheduler.on_error { |error| check [Planned, *INTERRUPTS].include?(error.class) && @phase == "the storm", error.full_message }
    watchdog.on_stall do
      scheduler.dump
      check false, "stalled with #{scheduler.stats}"
    end
  end

  def run_batch(size)
    calm_size = @errands.empty? ? 0 : size / 4
    @tasks = Thread::Queue.new
    conduct do
      Cores.apart { calm(calm_size) }
      storm(size - calm_size)
    end
    @scheduler.run
    dismiss_helpers
    check_books
  end

  private

  def conduct(&) = Fiber.schedule(&)
  def pick(list) = list.sample(random: @random)
  def toss = @random.rand(2).zero?
  def moment = @random.rand(0.0004)
  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)
  def book(account, amount = 1) = @books[account] << amount
  def balanced?(*accounts) = accounts.map { @books[_1].sum }.uniq.one?
  def shielded(&) = Thread.handle_interrupt(Object => :never, &)
  def at_waits(&) = Thread.handle_interrupt(Object => :on_blocking, &)
  def exposed(&) = Thread.handle_interrupt(Object => :immediate, &)

  def check(condition, message)
    return true if condition

    shielded do
      Fiber.blocking do
        warn "stress: in #{@phase}: #{message}"
        exit! false
      end
    end
  end

  def check_books
    @phase = "the audit"
    self.class.hooks[:audit].each { instance_eval(&_1) }
    check balanced?(:begun, :ended), "a wait did not end exactly once"
    stats = @scheduler.stats
    check stats.values_at(:live_fibers, :ready_fibers, :timers, :watches, :running_offloads).all?(&:zero?), "left over: #{stats}"
    @books.each_value(&:clear)
  end

  # After a fiber has ended, the loop wakes by itself to give stacks back. So the calm
  # has a standing crew, waits for that to pass, and leaves the outings until last.
  def calm(size)
    crew = Array.new(CREW) { Fiber.schedule { help(@tasks) } }
    sleep SETTLING
    [@errands.reject { _1.kind == :outing }, @errands].each do |errands|
      left = errands.empty? ? 0 : size / 2
      left -= with_bystanders { rounds(errands, left) } while left.positive?
    end
    @tasks.close
    crew.each(&:join)
  end

  def in_crew(&block) = Thread::Queue.new.tap { @tasks << [block, _1] }

  # Only a round's last wake-up has nothing after it, so rounds are short. Returns how many errands ran.
  def rounds(errands, limit)
    width = pick([1, 1, 2, 3])
    width * limit.ceildiv(width).clamp(..50).times do
      chosen = Array.new(width) { pick(errands) }
      @phase = "the calm, at #{chosen.map(&:name).join(", ")}"
      (chosen.map { |errand| in_crew { perform(errand) } } << in_crew { dawdle }).each(&:pop)
    end
  end

  # Varies when the loop goes to sleep, so that wake-ups arrive at each step on its way there.
  def dawdle
    due = now + @random.rand(pick([5e-6, 2e-5, 1e-4]))
    nil while now < due
  end

  # The loop sleeps in other ways when there is a second thread, or a descriptor to watch.
  def with_bystanders
    IO.pipe do |reader, writer|
      hire_helpers if toss
      watcher = in_crew { reader.read(1) } if toss
      yield.tap do
        writer.write(".")
        watcher&.pop
        dismiss_helpers
      end
    end
  end

  def storm(size)
    @phase = "the storm"
    @workers = []
    tickets = Array.new(size, true)
    idle = Thread::Queue.new
    gate = Thread::Queue.new
    fibers = Array.new(WORKERS) { Fiber.schedule { work(tickets, idle, gate) } }
    WORKERS.times { idle.pop }
    dismiss_helpers
    gate.close
    fibers.each(&:join)
  end

  # A worker stays until nobody can attack it any more, and then takes what is pending.
  def work(tickets, idle, gate)
    shielded do
      @workers << Fiber.current
      absorbing { at_waits { step(pick(@mix)) while tickets.pop } }
      idle << true
      gate.pop
      absorbing { exposed { Thread.pass } }
    end
  end

  def absorbing
    yield
  rescue *INTERRUPTS
    retry
  end

  def step(operation)
    Timeout.timeout(0.00005 + (moment * (operation.weight < 10 ? 20 : 1)), pick([nil, Cancelled])) { perform(operation) }
  rescue *INTERRUPTS
    nil
  end

  def perform(operation)
    book :begun
    send(operation.name)
  ensure
    book :ended
    @watchdog.beat
  end

  # Has another Ruby thread run the block, and returns a queue for its value.
  def on_thread(&block)
    Thread::Queue.new.tap do |answer|
      staffing do
        hire_helpers if @helpers.empty?
        @requests << [block, answer]
      end
    end
  end

  # The same, in a fiber or on a thread.
  def elsewhere(&block)
    return on_thread(&block) if toss
    return in_crew(&block) unless @tasks.closed?

    Thread::Queue.new.tap { |answer| Fiber.schedule { answer << exposed { block.call } } }
  end

  def staffing(&) = shielded { @staffing.synchronize(&) }

  def hire_helpers
    requests = @requests = Thread::Queue.new
    @helpers = Array.new(2) { Thread.new { exposed { help(requests) } } }
  end

  def help(requests)
    while (request = requests.pop)
      request.last << request.first.call
      @watchdog.beat
    end
  rescue StandardError => error
    check false, error.full_message
  end

  # They first do what they were asked.
  def dismiss_helpers
    leaving = staffing do
      @requests&.close
      @helpers.slice!(0..)
    end
    leaving.each(&:join)
  end
end

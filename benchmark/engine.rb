# frozen_string_literal: true

# Runs a block under the scheduler that ENGINE names, inside a measured process.
module Engine
  NAME = ENV.fetch("ENGINE", "builtin")
  THREADS = NAME.end_with?("threads")

  def self.scheduler
    case NAME
    when "builtin" then Fiber::BuiltinScheduler.new
    when "builtin_sliced" then Fiber::BuiltinScheduler.new.tap { |builtin| builtin.time_slice = 0.005 }
    when "builtin_offload" then Fiber::BuiltinScheduler.new.tap { |builtin| builtin.offload_threshold = 0.001 }
    when /\Aasync/ then async
    when "carbon_fiber" then carbon_fiber
    when "libev_scheduler" then require("libev_scheduler") && Libev::Scheduler.new
    when "uringmachine" then uringmachine
    end
  end

  def self.async
    require "async"
    selector = NAME.end_with?("uring") ? IO::Event::Selector::URing : IO::Event::Selector::EPoll
    Async::Scheduler.new(selector: selector.new(Fiber.current))
  end

  def self.carbon_fiber
    require "carbon_fiber"
    abort "carbon_fiber fell back to its Ruby selector" if $LOADED_FEATURES.any?(%r{carbon_fiber/native/fallback})
    CarbonFiber::Scheduler.new
  end

  def self.uringmachine
    require "uringmachine"
    require "uringmachine/fiber_scheduler"
    # It takes `sleep 0` to mean for ever.
    Class.new(UM::FiberScheduler) { def kernel_sleep(duration = nil) = duration&.zero? ? self.yield : super }.new(UM.new)
  end

  def self.run(&)
    abort "YJIT is off" unless defined?(RubyVM::YJIT) && RubyVM::YJIT.enabled?
    abort "M:N threads are off" if NAME == "mn_threads" && !RUBY_DESCRIPTION.include?("+MN")
    Warning[:experimental] = false
    $stdout.sync = true
    Thread.abort_on_exception = true
    return spawn(&).join if NAME == "light_threads"
    return yield if THREADS

    Fiber.set_scheduler(scheduler)
    spawn(&)
    Fiber.scheduler.respond_to?(:run) ? Fiber.scheduler.run : Fiber.set_scheduler(nil)
  end

  if NAME == "light_threads"
    def self.spawn(&) = Thread::Light.new(&)
  elsif THREADS
    def self.spawn(&) = Thread.new(&)
  elsif NAME == "libev_scheduler"
    # It does not keep a blocked fiber from the GC, and then crashes.
    @live = {}.compare_by_identity
    def self.spawn = Fiber.schedule { (@live[Fiber.current] = true) && yield.then { @live.delete(Fiber.current) } }
  else
    def self.spawn(&) = Fiber.schedule(&)
  end

  # Runs `count` strands and returns the sum of their results.
  def self.sum(count)
    results = Thread::Queue.new
    count.times { |index| spawn { results << yield(index) } }
    count.times.sum { results.pop }
  end

  # Prints operations per second, and exits. The block sets up, then returns the size of a batch and a lambda
  # that runs one. The lambda returns how many of its operations gave the right result.
  def self.measure(seconds)
    run do
      size, batch = yield
      rates = [seconds / 3, seconds].map do |duration| # the first warms up
        start = now
        batches = (1..).find do
          batch.call == size or exit!(warn("wrong result") || 1)
          now - start >= duration
        end
        batches * size / (now - start)
      end
      puts rates.last
      exit!(0)
    end
  end

  def self.now = Process.clock_gettime(Process::CLOCK_MONOTONIC)
end

# frozen_string_literal: true

require_relative "helper"

# A bundle may pin any version of the timeout gem. Each gets a process of its own.
class OldTimeoutTest < LibraryTest
  VERSIONS = %w[0.4.3 0.4.4 0.5.0 0.6.0 0.6.1].freeze

  PROGRAM = <<~RUBY
    require "timeout"
    require "delegate"

    def outcome
      yield
    rescue Exception => error
      [error.class, error.message, error.cause.class]
    end

    def swallow = (sleep rescue $!.class)

    def direct
      return Timeout::Error unless Fiber.scheduler

      Fiber.scheduler.timeout_after(0.01, Timeout::Error, "execution expired") { swallow }
    end

    CALLS = {
      value: -> { Timeout.timeout(9) { |seconds| seconds } },
      break: -> { Timeout.timeout(9) { break :left } },
      rescue: -> { Timeout.timeout(0.01) { swallow } },
      message: -> { Timeout.timeout(0.01, nil, "late") { swallow } },
      included: -> { Object.new.extend(Timeout).instance_eval { timeout(0.01) { swallow } } },
      inner: -> { Timeout.timeout(9) { Timeout.timeout(0.01) { swallow } rescue [:inner, $!.class] } },
      outer: -> { Timeout.timeout(0.01) { Timeout.timeout(9) { swallow } rescue :inner } },
      class: -> { Timeout.timeout(0.01, IOError) { swallow } },
      explicit: -> { Timeout.timeout(0.01, Timeout::Error) { swallow } },
      explicit_inside: -> { Timeout.timeout(9) { Timeout.timeout(0.01, Timeout::Error) { swallow } } },
      direct: -> { [direct, Timeout.timeout(9) { direct }, Timeout.timeout(nil) { direct }] }
    }
    report = -> { p(CALLS.transform_values { |call| outcome(&call) }.to_a) }
    overriding = Class.new(Fiber::BuiltinScheduler) { def timeout_after(*, &) = 1.then { super } }

    puts Timeout::VERSION, Timeout.method(:timeout).source_location.first.include?("/gems/timeout-")
    report.call
    [:builtin, overriding.new, SimpleDelegator.new(Fiber::BuiltinScheduler.new)].each do |scheduler|
      Thread.new { Fiber.set_scheduler(scheduler) && Fiber.schedule(&report) }.join
    end
  RUBY

  VERSIONS.each do |version|
    define_method(:"test_version_#{version.tr(".", "_")}_behaves_as_in_threads") do
      # By path, since RubyGems would take Ruby's own copy for the version that that has.
      library = File.join(Gem.dir, "gems", "timeout-#{version}", "lib")
      lines = IO.popen([RbConfig.ruby, "-I", library, "-e", PROGRAM], err: %i[child out]) { |io| io.readlines(chomp: true) }
      loaded, from_gem, in_threads, *in_fibers = lines

      assert_equal [version, "true"], [loaded, from_gem]
      assert_includes in_threads, '[:rescue, [Timeout::Error, "execution expired"'
      assert_equal [in_threads] * 3, in_fibers
    end
  end
end

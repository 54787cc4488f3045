# frozen_string_literal: true

require "json"

# One side of the comparison, inside the process that runs the tests. It keeps
# a journal, from which Suite can tell which test hung or crashed.
module Side
  ORDERS = JSON.parse(File.read(ENV.delete("PARITY_ORDERS")), symbolize_names: true)
  PID = Process.pid

  class << self
    def wanted?(name) = !ORDERS[:done].include?(name) && (ORDERS[:only].nil? || ORDERS[:only].include?(name))

    # Runs the block in a new scheduled fiber or Thread, which light.rb may have replaced.
    def strand(&)
      result = ORDERS[:side] == "fiber" ? in_fiber(&) : Thread.new { contain(&) }.value
      raise "the test's #{ORDERS[:side]} was killed" if @testing

      result
    rescue Exception => error # rubocop:disable Lint/RescueException -- a signal or an exit that reached the main program
      abandon(error)
    end

    # Runs one test, with its setup and teardown.
    def test(name)
      @test = { name:, outcome: :pass }
      @testing = true
      note(name:)
      before = switches
      yield.tap do
        note(**@test, switches: switches - before)
        @testing = false
      end
    end

    # The first problem is the cause of any others.
    def record(outcome, error)
      return unless @test[:outcome] == :pass

      @test.update(outcome:, detail: text("#{error.class}: #{error.message[0, 400]} at #{error.backtrace&.first(2)&.join(", ")}"))
    end

    def testing? = @testing

    # Called just before the test's body, from the framework's own code.
    def witness
      scheduler = Fiber.current_scheduler
      scheduled = @scheduler && scheduler == @scheduler && scheduler.waits.any? { _1[:fiber] == Fiber.current }
      threaded = Fiber.scheduler.nil? && Thread.current != Thread.main
      light = ORDERS[:side] == "light" && Thread.current.instance_of?(Thread::Light)
      @test[:place] = (:fiber if scheduled) || (:light if light) || (:thread if threaded)
    end

    def text(string) = string.b.force_encoding(Encoding::UTF_8).scrub
    def finish = note(finished: true)

    private

    def switches = (ORDERS[:side] == "light" ? Thread.scheduler : @scheduler)&.stats&.fetch(:switches) || 0

    def in_fiber(&)
      @scheduler = Fiber.set_scheduler(:builtin)
      @scheduler.time_slice = ORDERS[:time_slice] if ORDERS[:time_slice]
      Fiber.schedule { contain(&) }.value.tap { Fiber.set_scheduler(@scheduler = nil) }
    end

    def contain
      yield
    rescue Exception => error # rubocop:disable Lint/RescueException -- the frameworks let signals and exits through
      abandon(error)
    end

    # Blames the latest test. It may have had no teardown, so those after it need a new process.
    def abandon(error)
      raise error unless Process.pid == PID && @test

      Thread.handle_interrupt(Object => :never) do
        record(:fail, error)
        note(**@test, abandoned: true)
        exit! false
      end
    end

    # No descriptor is kept, since tests count and close them.
    def note(**entry)
      Fiber.blocking { File.binwrite(ORDERS[:journal], "#{JSON.generate(entry)}\n", mode: "ab") } if Process.pid == PID
    end
  end
end

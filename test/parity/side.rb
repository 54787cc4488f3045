# frozen_string_literal: true

require "json"

# One side of the comparison, inside the process that runs the tests. It keeps
# a journal, from which Suite can tell which test hung or crashed.
module Side
  ORDERS = JSON.parse(File.read(ENV.delete("PARITY_ORDERS")), symbolize_names: true)
  PID = Process.pid

  class << self
    def wanted?(name) = !ORDERS[:done].include?(name) && (ORDERS[:only].nil? || ORDERS[:only].include?(name))

    # Runs one test, with its setup and teardown.
    def run(name, &)
      @outcome = [:pass]
      @place = nil
      note(name:)
      result, switches = ORDERS[:side] == "fiber" ? in_fiber(&) : Thread.new { [contain(&), 0] }.value
      result
    rescue Exception => error # rubocop:disable Lint/RescueException -- a signal or an exit that reached the main program
      record(:escape, error)
      nil
    ensure
      note(name:, outcome: @outcome[0], detail: @outcome[1], place: @place, switches:)
    end

    # The first problem is the cause of any others.
    def record(outcome, error)
      @outcome = [outcome, text("#{error.class}: #{error.message[0, 400]} at #{error.backtrace&.first(2)&.join(", ")}")] if @outcome[0] == :pass
    end

    # Called just before the test's body, from the framework's own code.
    def witness
      scheduler = Fiber.current_scheduler
      @place = if scheduler.nil? then Thread.current == Thread.main ? :main : :thread
               elsif scheduler.instance_of?(Fiber::BuiltinScheduler) && scheduler.waits.any? { _1[:fiber] == Fiber.current } then :fiber
               end
    end

    def text(string) = string.b.force_encoding(Encoding::UTF_8).scrub
    def finish = note(finished: true)

    private

    def in_fiber(&)
      scheduler = Fiber.set_scheduler(:builtin)
      scheduler.time_slice = ORDERS[:time_slice] if ORDERS[:time_slice]
      fiber = Fiber.schedule do
        before = scheduler.stats[:switches]
        [contain(&), scheduler.stats[:switches] - before]
      end
      fiber.value
    ensure
      fiber&.kill
      Fiber.set_scheduler(nil)
    end

    def contain
      yield
    rescue Exception => error # rubocop:disable Lint/RescueException -- the frameworks let signals and exits through
      raise unless Process.pid == PID

      record(:error, error)
      nil
    end

    # No descriptor is kept, since tests count and close them.
    def note(**entry)
      File.binwrite(ORDERS[:journal], "#{JSON.generate(entry)}\n", mode: "ab") if Process.pid == PID
    end
  end
end

# frozen_string_literal: true

# In every other batch, fibers run only because the main program waits in Queue#pop.
class Stress
  errands ask_main: 50

  module MainProgram
    private

    def conduct
      return super unless @errands.any? { _1.name == "ask_main" }

      questions = @questions = Thread::Queue.new
      super do
        yield
        questions.close
      end
      (@main_answers = !@main_answers) ? answer(questions) : Fiber.schedule { answer(questions) }
    end
  end
  prepend MainProgram

  private

  def answer(questions)
    while (question = questions.pop)
      question << :answer
    end
  end

  def ask_main
    check Thread::Queue.new.tap { @questions << _1 }.pop == :answer, "the main program's answer was lost"
  rescue ClosedQueueError # a nested fiber outlived the storm
    nil
  end
end
